"""An example of a plugin: fine-tunes a pretrained causal language model from transformers."""
