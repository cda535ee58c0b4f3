"""Runs a script job's program on one node: its ranks, its working directory, its output folder and its metrics."""
