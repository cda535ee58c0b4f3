"""Fine-tuning the denoiser of any diffusers pipeline that has a family adapter. See docs/diffusers.md."""
