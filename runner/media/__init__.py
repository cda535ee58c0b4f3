"""Decodes and encodes images, video, audio and arrays. Each reader checks its size limits before it decodes."""
