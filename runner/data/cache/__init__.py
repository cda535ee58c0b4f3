"""The cache in the run store: what is computed from the data once and then reused. All of it can be recomputed."""
