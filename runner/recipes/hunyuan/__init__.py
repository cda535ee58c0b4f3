"""HunyuanVideo-I2V: a still and a caption to a clip, by rectified flow."""
