"""Benchmarks of runner's speed, memory use and fault recovery, run through the real product.

The results are in docs/performance.md and docs/faults.md.
"""
