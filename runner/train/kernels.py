"""Sets torch's process-wide kernel options: TF32, determinism and the attention backend."""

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

_FALLBACK_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def configure_torch(manifest: Manifest) -> None:
    """Apply the manifest's settings for TF32 and deterministic algorithms."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = manifest.precision.uses_tf32
    if manifest.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def set_process_defaults() -> None:
    """Set the options that every worker process needs. Call this before any network is built or imported."""
    hub_kernels.block_download()
    # A tokenizer that has used its threads warns in every loader process that is forked after that.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # cuDNN attention builds a new plan for every shape, and in encoding and sampling shapes vary with the text.
    torch.backends.cuda.enable_cudnn_sdp(False)


def training_attention(backend: str) -> AbstractContextManager[Any]:
    """Return a context for a step's forward and backward passes, which prefers `backend` wherever it applies."""
    if backend == "cudnn":
        return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_FALLBACK_BACKENDS], set_priority=True)
    return contextlib.nullcontext()


@contextlib.contextmanager
def nondeterministic_allowed() -> Iterator[None]:
    """Turn deterministic mode off for frozen encoders and decoders, which need nondeterministic CUDA kernels.

    A resume stays exact as long as features come from the cache, because generated samples do not affect training.
    """
    if not torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True)
