"""The run store: runs, attempts, state, metrics, logs and the list of checkpoints."""
