"""A simulated GPU: runs torch's real CUDA code, allocator included, on a machine without a GPU. See docs/gpu.md.

`runtime` replaces the CUDA libraries with a stub (stub.c) whose kernels do nothing. `numerics` then computes each
operation's values on the CPU, and `nccl` runs the collectives over gloo.
"""
