"""Builds a recipe's networks and gives them memory.

A network is first built on the meta device (`meta_device`), and transformed there for LoRA, quantization, FP8 and
activation checkpointing (`meta_model`). It is then allocated one block at a time, each block going straight to the
parallel strategy (`materialize`), so that no rank has to hold the whole network.
"""
