"""torch's process-wide choices of kernel: TF32, determinism and the attention backend."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.plugin import Manifest
from runner.train import hub_kernels

_USUAL_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def configure_torch(manifest: Manifest) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = manifest.precision.uses_tf32
    if manifest.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def set_process_defaults() -> None:
    """Call this before any network is built or imported."""
    hub_kernels.block_download()
    # A tokenizer that has used its threads warns in every loader process that is forked after that.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # cuDNN plans anew for every shape, and the shapes of encoding and sampling follow the text's length.
    torch.backends.cuda.enable_cudnn_sdp(False)


def training_attention(backend: str) -> AbstractContextManager[Any]:
    """The context for a step's forward and backward passes. It prefers `backend` wherever that supports the call."""
    if backend == "cudnn":
        return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_USUAL_BACKENDS], set_priority=True)
    return contextlib.nullcontext()


@contextlib.contextmanager
def nondeterministic_allowed() -> Iterator[None]:
    """For frozen encoders and decoders, some of whose CUDA kernels have no deterministic version.

    Resume stays exact where features come from the cache, since samples do not affect training.
    """
    if not torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True)
