"""Checks that each number format trains as float32 does, and that the host never waits for the device in a step."""

from __future__ import annotations

import contextlib
import io
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

from runner import api
from runner.diagnostics.results import Result
from runner.diagnostics.synthetic import largest_loop, one_step
from runner.diagnostics.waits import counting_waits
from runner.distributed.world import World
from runner.hub.weights import ChainedWeights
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
_OLDEST_CAPABILITY = {"bf16": (8, 0), "cuDNN attention": (8, 0), "FP8": (8, 9), "compiled": (7, 0)}


def formats(device: torch.device, manifests: Path, *, tiny: bool) -> Iterator[Result]:
    def start(settings: list[str], on: torch.device = device) -> Loop:
        return _loop(manifests / "tts_stage1.toml", settings, on, tiny=tiny)

    steps = 16 if tiny else 40
    exact = _losses(start([]), steps)
    first, wanted = statistics.fmean(exact[:4]), statistics.fmean(exact[-4:])
    yield Result.of(
        wanted < (1 - 2 * _TOLERANCE) * first, f"in float32 the loss falls from {first:.3f} to {wanted:.3f}"
    )
    if device.type == "cuda":
        error = abs(_losses(start([], torch.device("cpu")), 2)[1] - exact[1])
        yield Result.of(error < _FLOAT32_TOLERANCE, f"the second step's loss is {error:.1g} from the CPU's")
    for name, settings in _VARIANTS.items():
        if reason := _unsupported(name, device):
            yield Result("skipped", f"{name}: {reason}")
            continue
        # Generating CPU kernels would take minutes.
        on_cpu = device.type == "cpu"
        with torch.compiler.set_stance(force_backend="aot_eager") if on_cpu else contextlib.nullcontext():
            yield from _compare(name, start(settings), steps, wanted)


def _unsupported(name: str, device: torch.device) -> str | None:
    if device.type == "cpu":
        return "it needs a GPU" if name == "cuDNN attention" else None
    if torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY.get(name, (0, 0)):
        return "this GPU lacks it"
    if name == "compiled" and (torch._dynamo.config.disable or not (shutil.which("gcc") or shutil.which("clang"))):
        return "torch.compile is turned off, or has no C compiler"
    return None


def _compare(name: str, loop: Loop, steps: int, wanted: float) -> Iterator[Result]:
    device, found = loop.world.device, statistics.fmean(_losses(loop, steps)[-4:])
    yield Result.of(abs(found / wanted - 1) < _TOLERANCE, f"{name} reaches {found:.3f}")
    # On the host, 8-bit AdamW reads its step counts, which looks like waiting.
    if device.type == "cuda" or name != "8-bit AdamW":
        work = loop.loader[loop.done]
        with counting_waits(device) as waits:
            one_step(loop, work)
        places = f", at {', '.join(waits)}" if waits else ""
        yield Result.of(not waits, f"{name} makes the host wait {waits.total()} times in a step{places}")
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
        loop = largest_loop(manifest, World(device))
    loop.networks.load(RandomInit(manifest, loop.networks.meta_models[MAIN].changing), ChainedWeights())
    return loop


def _losses(loop: Loop, steps: int) -> list[float]:
    return [one_step(loop).totals.named()["loss"] for _ in range(steps)]
