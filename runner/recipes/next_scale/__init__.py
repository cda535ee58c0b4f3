"""Next-scale autoregressive text to image, after STAR and VAR, and its multi-scale tokenizer."""
