"""Estimates a run's memory on one device, by tracing its real networks on fake tensors."""
