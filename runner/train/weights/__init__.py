"""Where tensors come from and go to: fresh, a checkpoint, a file, an earlier run."""
