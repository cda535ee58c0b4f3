"""Starting, supervising and stopping runs."""
