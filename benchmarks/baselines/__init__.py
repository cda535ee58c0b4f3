"""The baseline scripts that runner is measured against. They use its networks, but not its training loop."""
