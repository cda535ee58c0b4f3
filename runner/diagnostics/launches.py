"""Checks, with real launches on all devices, that a resume is exact and that the strategies match one process."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from runner import api
from runner.diagnostics.collectives import process_count
from runner.diagnostics.results import Result
from runner.errors import RunnerError
from runner.runs.run import Run
from runner.runs.store import Store

_STEPS = 6
_TOLERANCE = 1e-3


class _Launcher:
    """Launches TTS stage 2 in float32 on random data, with its critic, loader processes and pinned memory."""

    def __init__(self, device: torch.device, manifests: Path, folder: Path) -> None:
        self.processes, self._manifest = process_count(device), manifests / "tts_stage2.toml"
        self._store, generator = Store(folder / "runs"), np.random.default_rng(0)
        for row in range(48):
            np.save(folder / f"{row}.npy", generator.standard_normal((8 + row, 16), np.float32))
        (folder / "metadata.csv").write_text("latents,text\n" + "".join(f"{n}.npy,row {n}\n" for n in range(48)))
        self._settings = [
            *(f"unset={key}" for key in ("init", "sample", "model.speaker", "optimizer.groups")),
            *(f"data.uri={folder / 'metadata.csv'}", 'model.codec={type="precomputed", dim=16, frame_rate=10}'),
            *("schedule.type=constant", "data.workers=1", "train.deterministic=true", "precision.compute=fp32"),
            *(f"train.steps={_STEPS}", "train.micro_batch=2", f"train.global_batch={4 * self.processes}"),
            *(f"parallel.device={device.type}", f"parallel.processes_per_node={self.processes}"),
            *("parallel.timeout_minutes=2", "log.every=1", "log.trackers=[]"),
        ]

    def launch(self, run_id: str, *settings: str) -> Run:
        spec = api.resolve(self._manifest, [*self._settings, *settings])
        return self._finished(run_id, api.launch(spec, runs=self._store.folder.uri, run_id=run_id))

    def resume(self, run_id: str) -> Run:
        return self._finished(run_id, api.resume(run_id, [f"train.steps={_STEPS}"], runs=self._store.folder.uri))

    def _finished(self, run_id: str, handle: api.Handle) -> Run:
        if handle.wait() != "finished":
            raise RunnerError(f'the launch "{run_id}" failed: {handle.status()["message"]}')
        return self._store.run(run_id)


def resume(device: torch.device, manifests: Path, *, tiny: bool) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        launcher = _Launcher(device, manifests, Path(folder))
        uninterrupted = launcher.launch("ddp")
        launcher.launch("resumed", f"train.steps={_STEPS // 2}")
        same = launcher.resume("resumed").checkpoint().identity == uninterrupted.checkpoint().identity
        yield Result.of(same, f"a resumed run {'equals' if same else 'differs from'} an uninterrupted one, bit for bit")
        layouts = {"one process": "parallel.processes_per_node=1"} if launcher.processes > 1 else {}
        layouts |= {"FSDP": "parallel.type=fsdp", "ZeRO-2": "parallel.type=deepspeed"}
        for name, setting in layouts.items():
            pairs = zip(
                launcher.launch(name.replace(" ", "-").lower(), setting).metrics(), uninterrupted.metrics(), strict=True
            )
            error = max(abs(record["loss"] - reference["loss"]) for record, reference in pairs)
            text = f"{name} is within {error:.1g} of the losses of DDP on {launcher.processes} processes"
            yield Result.of(error < _TOLERANCE, text)
