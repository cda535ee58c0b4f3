"""The built-in adapters for diffusers' model families. `runner.diffusion.family` has their base class."""
