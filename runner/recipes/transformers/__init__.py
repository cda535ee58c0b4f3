"""Fine-tunes causal language models, sequence-to-sequence models and Whisper from transformers."""
