"""Checks that each number format trains like float32, and that a training step causes no host sync."""

from __future__ import annotations

import contextlib
import io
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

from runner import api
from runner.checkpoint.load import TrainedWeights
from runner.diagnostics.host_syncs import counting_host_syncs
from runner.diagnostics.results import Result
from runner.diagnostics.synthetic import one_step, synthetic_loop
from runner.distributed.world import World
from runner.models.random_init import RandomInit
from runner.plugin import MAIN
from runner.train.loop import Loop

_TOLERANCE = 0.05
_FLOAT32_TOLERANCE = 1e-4
_VARIANTS = {
    "bf16": ["precision.compute=bf16"],
    "cuDNN attention": ["precision.compute=bf16", "train.attention=cudnn"],
    "fp16 with loss scaling": ["precision.compute=fp16"],
    "FP8": ["precision.compute=bf16", "precision.fp8=true"],
    "8-bit AdamW": ["optimizer.type=adamw8bit", "optimizer.betas=[0.9, 0.99]"],
    "compiled": ["train.compile=true"],
}
_MIN_CAPABILITY = {"bf16": (8, 0), "cuDNN attention": (8, 0), "FP8": (8, 9), "compiled": (7, 0)}


def formats(device: torch.device, manifests: Path, *, tiny: bool) -> Iterator[Result]:
    """Train a small TTS model in float32 and in each variant, and compare the final losses."""

    def build_loop(settings: list[str], on: torch.device = device) -> Loop:
        return _loop(manifests / "tts_stage1.toml", settings, on, tiny=tiny)

    steps = 16 if tiny else 40
    reference = _losses(build_loop([]), steps)
    first, expected = statistics.fmean(reference[:4]), statistics.fmean(reference[-4:])
    yield Result.of(
        expected < (1 - 2 * _TOLERANCE) * first, f"in float32 the loss falls from {first:.3f} to {expected:.3f}"
    )
    if device.type == "cuda":
        error = abs(_losses(build_loop([], torch.device("cpu")), 2)[1] - reference[1])
        yield Result.of(error < _FLOAT32_TOLERANCE, f"the second step's loss differs from the CPU's by {error:.1g}")
    for name, settings in _VARIANTS.items():
        if reason := _unsupported(name, device):
            yield Result("skipped", f"{name}: {reason}")
            continue
        # Generating CPU kernels would take minutes.
        on_cpu = device.type == "cpu"
        with torch.compiler.set_stance(force_backend="aot_eager") if on_cpu else contextlib.nullcontext():
            yield from _compare(name, build_loop(settings), steps, expected)


def _unsupported(name: str, device: torch.device) -> str | None:
    if device.type == "cpu":
        return "it needs a GPU" if name == "cuDNN attention" else None
    if torch.cuda.get_device_capability(device) < _MIN_CAPABILITY.get(name, (0, 0)):
        return "this GPU does not support it"
    if name == "compiled" and (torch._dynamo.config.disable or not (shutil.which("gcc") or shutil.which("clang"))):
        return "torch.compile is turned off, or has no C compiler"
    return None


def _compare(name: str, loop: Loop, steps: int, expected: float) -> Iterator[Result]:
    device, final_loss = loop.world.device, statistics.fmean(_losses(loop, steps)[-4:])
    yield Result.of(abs(final_loss / expected - 1) < _TOLERANCE, f"{name} reaches a loss of {final_loss:.3f}")
    # On the CPU, 8-bit AdamW reads its step counts, which would be counted as host syncs.
    if device.type == "cuda" or name != "8-bit AdamW":
        micro_batches = loop.loader[loop.steps_done]
        with counting_host_syncs(device) as syncs:
            one_step(loop, micro_batches)
        places = f", at {', '.join(syncs)}" if syncs else ""
        yield Result.of(not syncs, f"{name} causes {syncs.total()} host syncs in a step{places}")
    if name == "FP8":
        layers = (layer for layer in loop.networks.modules[MAIN].modules() if type(layer).__name__ == "Float8Linear")
        emulated = {layer.config.emulate for layer in layers}  # type: ignore[union-attr]
        yield Result.of(emulated == {device.type == "cpu"}, f"FP8 is {'emulated' if True in emulated else 'real'}")


def _loop(file: Path, settings: list[str], device: torch.device, *, tiny: bool) -> Loop:
    sizes = ["model.width=256", "model.mlp_width=256", "model.text.max_tokens=16", "schedule.warmup_steps=0"]
    sizes += [f"model.blocks={1 if tiny else 4}", f"model.max_frames={8 if tiny else 128}", "optimizer.lr=5e-4"]
    sizes += [f"train.{key}_batch={2 if tiny else 16}" for key in ("global", "micro")]
    manifest = api.resolve(file, [*sizes, "precision.compute=fp32", *settings]).manifest
    with contextlib.redirect_stdout(io.StringIO()):
        loop = synthetic_loop(manifest, World(device))
    loop.networks.load(TrainedWeights(weights=RandomInit(manifest, loop.networks.meta_models[MAIN].changing)))
    return loop


def _losses(loop: Loop, steps: int) -> list[float]:
    return [one_step(loop).totals.to_metrics()["loss"] for _ in range(steps)]
