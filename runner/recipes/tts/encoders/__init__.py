"""The text-to-speech recipe's pluggable parts: text encoders, audio codecs and speaker encoders."""
