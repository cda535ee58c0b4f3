"""What is computed from the data once and kept in the run store. All of it can be computed again."""
