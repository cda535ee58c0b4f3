"""Runs the job as an Indexed Job with a headless Service. It needs no operator."""
