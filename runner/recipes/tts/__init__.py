"""Text to speech by flow matching with span infilling."""
