"""One HTML page about some runs. It has no script, and fetches nothing."""
