"""The manifest's tables, as frozen pydantic models, and the base class of each kind of component.

`Manifest` and its tables refer to each other's types, because a table's rules and hooks are given the whole manifest. A
config module imports torch only inside the methods that build something, so that validation stays fast.
"""
