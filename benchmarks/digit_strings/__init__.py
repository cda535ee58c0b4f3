"""Measures whether the TTS recipe generalizes: it trains on strings of recorded digits, and speaks unseen strings."""
