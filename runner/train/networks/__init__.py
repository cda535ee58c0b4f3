"""From a manifest to networks that are ready to train: first without memory, then a block at a time."""
