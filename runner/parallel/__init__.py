"""Process groups, and the strategies that spread a network over them."""
