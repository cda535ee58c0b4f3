"""The frozen encoder of Pyramid Flow: its causal video VAE."""
