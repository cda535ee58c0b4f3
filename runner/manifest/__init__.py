"""From TOML to a fully specified run."""
