"""Readers for the layouts that data comes in. None imports torch."""
