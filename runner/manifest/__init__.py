"""Turns TOML manifests and command-line overrides into a validated `RunSpec`."""
