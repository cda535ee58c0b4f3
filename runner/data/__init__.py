"""The data pipeline, from the files at `data.uri` to the rows of each training step.

1. `sources/` reads the user's layout (a folder, a table or shards) as records, and maps them to the model's roles.
2. `indexing.py` hashes the contents of every row and writes the index, which `index.py` reads.
3. `preparation.py` runs the frozen encoders to fill the feature cache (`cache/`), splits off the held-out rows and
   sorts the rows into buckets. Its result is an `IndexedData` (`prepared.py`), which a recipe's `Dataset` reads.
4. `order.py` computes which rows each step trains on.
"""
