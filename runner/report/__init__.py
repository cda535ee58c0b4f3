"""The HTML report on one or more runs: a single page, with no scripts and no external resources."""
