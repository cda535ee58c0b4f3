"""The run store: runs and their attempts, with their state, metrics, logs and checkpoint files."""
