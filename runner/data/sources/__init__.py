"""Readers for the layouts that datasets come in. Nothing in this package imports torch.

`layouts.py` finds the parts (tables, folders or shards) at a URI, and picks a reader for each. A reader yields
`Record`s, which are flat fields named as in the user's data. `roles.py` filters the records and maps their fields to
the roles that the model reads, which gives the rows of the index.
"""
