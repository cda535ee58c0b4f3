"""HunyuanVideo-I2V: generates a video from an image and a caption, with rectified flow."""
