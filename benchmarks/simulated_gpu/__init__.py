"""A simulated GPU: torch's own CUDA code, allocator included, on a machine that has none. See docs/gpu.md.

`runtime` replaces the CUDA libraries with a stub whose kernels do nothing. `numerics` then computes each operation's
values on the CPU, and `nccl` moves the collectives' bytes over gloo.
"""
