"""Train generative models from one TOML manifest."""
