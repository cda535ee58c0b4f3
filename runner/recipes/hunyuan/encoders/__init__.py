"""The frozen encoders of HunyuanVideo-I2V: its causal 3D VAE, and LLaVA with CLIP."""
