"""Train generative models from one TOML manifest."""

from runner import _compat

_compat.install()
