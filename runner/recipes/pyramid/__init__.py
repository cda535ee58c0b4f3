"""Pyramid Flow: flow matching in stages of increasing resolution, conditioned on downsampled past frames."""
