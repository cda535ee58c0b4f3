"""Whether the CUDA paths compute what float32 does, without waiting for the device, and resume exactly."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.parts import largest_loop, one_step
from benchmarks.racing import TTS
from runner import api
from runner.manifest.kinds import MAIN
from runner.runs.store import Store
from runner.train.weights.fresh import Fresh
from runner.train.weights.sources import Layered

WRONG = "WRONG"
_TOLERANCE = 0.05
_VARIANTS = {
    "bf16": ["precision.compute=bf16"],
    "fp16 with loss scaling": ["precision.compute=fp16"],
    "FP8": ["precision.compute=bf16", "precision.fp8=true"],
    "8-bit AdamW": ["optimizer.type=adamw8bit", "optimizer.betas=[0.9, 0.99]"],
    "compiled": ["train.compile=true"],
}


def _line(sound: bool, text: str) -> str:
    return f"{'ok' if sound else WRONG}: {text}"


class _HostReads(TorchDispatchMode):
    def __init__(self, found: list[Any]) -> None:
        super().__init__()
        self._found = found

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operation.overloadpacket.__name__ in ("_local_scalar_dense", "is_nonzero", "nonzero", "masked_select"):
            self._found.append(operation)
        return operation(*arguments, **(keywords or {}))


@contextlib.contextmanager
def _waits(device: torch.device) -> Iterator[list[Any]]:
    """Each time that the host waits for the device. On a CPU, each operation that would make it."""
    found: list[Any] = []
    if device.type == "cpu":
        with _HostReads(found):
            yield found
        return
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield found
        torch.cuda.set_sync_debug_mode("default")
    found += [warning for warning in seen if "called a synchronizing" in str(warning.message)]


def _train(device: torch.device, settings: list[str]) -> tuple[list[float], int, Any]:
    """The losses, how often a further step waits, and the network."""
    tiny = device.type == "cpu"
    sizes = ["model.width=256", "model.mlp_width=256", "model.text.max_tokens=16", "schedule.warmup_steps=0"]
    sizes += [f"model.blocks={1 if tiny else 4}", f"model.max_frames={8 if tiny else 128}", "optimizer.lr=5e-4"]
    sizes += [f"train.{key}_batch={2 if tiny else 16}" for key in ("global", "micro")]
    manifest = api.resolve(TTS, [*sizes, "precision.compute=fp32", *settings]).manifest
    loop = largest_loop(manifest, device)
    loop.networks.load(Fresh(manifest, loop.networks.blueprints[MAIN].changing), Layered())
    losses = [one_step(loop).totals.named()["loss"] for _ in range(16 if tiny else 40)]
    work = loop.loader[loop.done]
    with _waits(device) as waits:
        one_step(loop, work)
    return losses, len(waits), loop.networks.modules[MAIN]


def formats(device: torch.device) -> Iterator[str]:
    exact, _, _ = _train(device, [])
    first, wanted = statistics.fmean(exact[:4]), statistics.fmean(exact[-4:])
    yield _line(wanted < (1 - 2 * _TOLERANCE) * first, f"in float32 the loss falls from {first:.3f} to {wanted:.3f}")
    for name, settings in _VARIANTS.items():
        losses, waits, network = _train(device, settings)
        found = statistics.fmean(losses[-4:])
        yield _line(abs(found / wanted - 1) < _TOLERANCE, f"{name} reaches {found:.3f}")
        # The 8-bit kernels cannot skip a step by themselves, so the host asks once. It also keeps their counts of
        # steps, and on a CPU reading those looks like a wait.
        if not (eight_bit := name == "8-bit AdamW") or device.type == "cuda":
            yield _line(waits <= eight_bit, f"{name} makes the host wait {waits} times in a step")
        if name == "FP8":
            emulated = {layer.config.emulate for layer in network.modules() if type(layer).__name__ == "Float8Linear"}
            yield _line(emulated == {device.type == "cpu"}, f"FP8 is {'emulated' if True in emulated else 'real'}")


def resume(device: torch.device) -> Iterator[str]:
    """Real launches, with the critic, loader processes and pinned memory."""
    with tempfile.TemporaryDirectory() as name:
        folder, generator = Path(name), np.random.default_rng(0)
        for row in range(48):
            np.save(folder / f"{row}.npy", generator.standard_normal((8 + row, 16), np.float32))
        (folder / "metadata.csv").write_text("latents,text\n" + "".join(f"{n}.npy,row {n}\n" for n in range(48)))
        settings = [f"unset={key}" for key in ("init", "sample", "model.speaker", "optimizer.groups")]
        settings += [f"data.uri={folder / 'metadata.csv'}", 'model.codec={type="precomputed", dim=16, frame_rate=10}']
        settings += ["schedule.type=constant", "data.workers=1", "train.deterministic=true"]
        settings += [f"parallel.device={device.type}", "train.micro_batch=8"]
        store = Store(folder / "runs")
        for run_id, steps in (("unbroken", 6), ("resumed", 3)):
            spec = api.resolve(TTS.with_name("tts_stage2.toml"), [*settings, f"train.steps={steps}"])
            handle = api.launch(spec, runs=store.folder.uri, run_id=run_id)
            yield _line(
                handle.wait() == "finished", f"a launch of {steps} steps {handle.status()['message'] or 'ends'}"
            )
        api.resume("resumed", ["train.steps=6"], runs=store.folder.uri).wait()
        unbroken, resumed = (store.run(run_id).checkpoint().identity for run_id in ("unbroken", "resumed"))
        yield _line(unbroken == resumed, "a resumed run is held against an unbroken one, bit for bit")
