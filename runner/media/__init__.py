"""Files as tensors. Each reader refuses what is past its limits before it decodes."""
