"""What the picture and video recipes share: VAEs, prompt encoders, attention, and diffusers' folder layout."""
