"""Measures speed and memory at full size, on random weights and the largest samples."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator
from itertools import islice

import torch

from benchmarks.racing import ROOT
from runner.diagnostics.synthetic import one_step, synthetic_loop
from runner.distributed.world import World
from runner.manifest.resolve import resolve
from runner.plugin import TOKENS, Manifest
from runner.train.flops import seconds_per_token
from runner.train.loader import local_counts
from runner.train.memory.estimate import Estimator


def _manifest(device: torch.device, name: str, *settings: str) -> Manifest:
    if device.type == "cuda":
        return resolve(ROOT / "manifests/full" / name, settings).manifest
    small = ["train.micro_batch=1", "train.global_batch=2", "resources.peak_tflops=1"]
    if name.startswith("tts"):
        small += [f"model.{size}" for size in ("width=256", "mlp_width=256", "blocks=1", "max_frames=8")]
        small += ["model.text.max_tokens=8"]
    return resolve(ROOT / "manifests" / name.replace("_24gb", ""), [*settings, *small]).manifest


def _tts(device: torch.device, *settings: str) -> Manifest:
    """Return stage 2 with its generator of 1 B parameters and no critic.

    The published micro-batch needs more memory.
    """
    without_critic = [f"unset={key}" for key in ("init", "objective.adversarial", "networks")]
    batch: tuple[str, ...] = (
        "train.micro_batch=32",
        "train.global_batch=128",
        "precision.compute=bf16",
        "precision.fp8=false",
    )
    batch += ("train.activation_checkpointing=false",)
    return _manifest(device, "tts_stage2.toml", *without_critic, *batch, "data.workers=0", *settings)


def _synchronized_time(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.monotonic()


def _speed(device: torch.device, *settings: str) -> tuple[float, str]:
    """Return the seconds per step, and a description with the throughput and the MFU."""
    gc.collect()
    loop = synthetic_loop(manifest := _tts(device, "train.compile=true", *settings), World(device))
    with torch.compiler.set_stance("force_eager"):
        at_peak = seconds_per_token(manifest, loop)
    steps, timed = loop.loader.from_step(0), 10 if device.type == "cuda" else 1
    for micro_batches in islice(steps, 2):
        one_step(loop, micro_batches)
    began = _synchronized_time(device)
    for micro_batches in islice(steps, timed):
        one_step(loop, micro_batches)
    seconds, tokens = (_synchronized_time(device) - began) / timed, local_counts(micro_batches)[TOKENS]
    mfu = f"{at_peak * tokens / seconds:.1%} MFU" if at_peak else "this GPU's peak is not known"
    return seconds, f"{seconds:.3f} s a step, {tokens / seconds:,.0f} frames a second, {mfu}"


def bf16(device: torch.device) -> Iterator[str]:
    yield f"TTS, bf16, compiled: {_speed(device)[1]} (target: 45%)"


def fp8(device: torch.device) -> Iterator[str]:
    (bf16_seconds, _), (seconds, details) = _speed(device), _speed(device, "precision.fp8=true")
    yield f"TTS, FP8, compiled: {bf16_seconds / seconds:.2f} times as fast as bf16 (target: 1.25); {details}"


def _memory(device: torch.device, manifest: Manifest) -> str:
    gc.collect()
    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()
    loop, estimated = synthetic_loop(manifest, World(device)), Estimator().estimate(manifest).peak
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    for _ in range(2):
        one_step(loop)
    if not on_gpu:
        return f"estimated {estimated / 1e9:.3f} GB; a CPU's peak is not measured"
    peak, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    error = f"the estimate is {estimated / peak - 1:+.1%} off (target: within 10%)"
    return f"peak {peak / 1e9:.1f} GB, reserved {reserved / 1e9:.1f} GB; {error}"


def estimate(device: torch.device) -> Iterator[str]:
    yield f"TTS, not compiled: {_memory(device, _tts(device, 'train.compile=false'))}"


def hunyuan(device: torch.device) -> Iterator[str]:
    manifest = _manifest(device, "hunyuan_i2v_lora_24gb.toml", "precision.frozen=nf4")
    yield f"Hunyuan LoRA (target: 24 GB): {_memory(device, manifest)}"
