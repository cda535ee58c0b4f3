"""The Kubernetes launcher: an Indexed Job with a headless Service. It needs no operator."""
