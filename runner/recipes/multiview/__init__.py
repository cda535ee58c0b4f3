"""Multi-view video diffusion, after Animate3D: MVDream, AnimateDiff and an IP-Adapter in one UNet."""
