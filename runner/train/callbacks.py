"""What happens between steps: logging, saving, evaluation and samples."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from runner.activity import Activity
from runner.checkpoint.save import Saver
from runner.plugin import EMA_NETWORK, MAIN, Manifest
from runner.processes import StopFlag
from runner.runs.best import Best
from runner.runs.checkpoints import step_folder
from runner.storage import Location
from runner.train.evaluation import evaluate
from runner.train.loop import Loop, StepResult
from runner.train.monitor import StepMonitor
from runner.train.profiling import ProfilerWindow
from runner.train.reporting import Reporter
from runner.train.sample_metrics import SampleEvaluation
from runner.train.sampling import Request, generate_on_ranks

_BETWEEN_STEPS = (Activity.LOADING, Activity.WAITING, Activity.LOGGING, Activity.EVALUATING, Activity.SAMPLING)
_RESCUE_SECONDS = 30


@dataclass
class Callbacks:
    manifest: Manifest
    loop: Loop
    constants: dict[str, Any]
    """What every checkpoint's state holds."""
    requests: list[Request]
    samples: Location
    stop: StopFlag
    reporter: Reporter | None
    saver: Saver | None
    best: Best
    profiler: ProfilerWindow
    monitor: StepMonitor
    saved_step: int
    on_samples: SampleEvaluation | None = None
    saved_time: float = field(default_factory=time.monotonic)
    unpruned_step: int | None = None
    """Of a checkpoint whose predecessors are yet to be pruned."""
    cut_short: bool = False
    """Whether a stop interrupted the last step's evaluation or samples."""

    def wants_save(self) -> bool:
        minutes = self.manifest.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self.saved_time >= 60 * minutes

    def after_step(self, done: int, result: StepResult, *, save: bool) -> None:
        manifest = self.manifest
        self.loop.world.activity.begin(Activity.LOGGING)
        self.profiler.reach(done)
        self.monitor.add(done, result)
        if self.reporter:
            self.reporter.stepped(done)
        if self.saver:
            self.saver.raise_if_failed()
            if not (self.saver.has_room or self.saver.is_writing):
                self.saver.reserve(self.loop.networks.state())
        if self._due(manifest.log.every) or (manifest.eval and self._due(manifest.eval.every)):
            if self.reporter:
                self.reporter.log_step(done, self._metrics(result))
            self._healthy()
        # Only this step's loss shows whether the weights of the last step's checkpoint are any good.
        if self.unpruned_step and self._healthy():
            self.prune()
        if done == self.loop.loader.steps:
            self._healthy()
            self.loop.loss_scaler.require_progress(done)
            self.save()
        elif manifest.checkpoint.is_milestone(done) or (
            (save or self._due(manifest.checkpoint.every)) and self._healthy()
        ):
            self.save()
        self.inspect()

    def save(self) -> None:
        if self.loop.done == self.saved_step:
            return
        self.finish_saving()
        self._start_saving()

    def _start_saving(self) -> None:
        # Among non-finite steps nothing is pruned.
        self.unpruned_step = self.loop.done if self._healthy() else None
        self.saved_step, self.saved_time = self.loop.done, time.monotonic()
        if self.saver:
            seen = {"samples": self.loop.meter.samples, "tokens": self.loop.meter.tokens}
            state = {"guard": self.loop.loss_scaler.state(), "seen": seen, "divergence": self.monitor.detector.state()}
            self.saver.save(self.loop.done, self.loop.networks.state(), state | self.constants)

    def prune(self) -> None:
        step, self.unpruned_step = self.unpruned_step, None
        if step and self.saver:
            self.saver.prune(step, self.best.step, self.monitor.detector.blow_ups)

    def save_before_failing(self) -> None:
        """After a failure between steps, which leaves the state intact. A sharded one needs all ranks to come here."""
        loop = self.loop
        if loop.world.activity.doing not in _BETWEEN_STEPS or loop.done == self.saved_step or not self.saver:
            return
        # The failure itself is what the user must be told.
        with contextlib.suppress(Exception):
            self.saver.mark_busy(True)
            self.saver.wait()
            self.saver.mark_busy(True)
            if self._healthy() and (not self.saver.sharded or loop.world.all_arrive(_RESCUE_SECONDS)):
                self._start_saving()
                self.saver.wait()
                loop.world.say(f"Saved step {loop.done} before failing.")
        self.saver.mark_busy(False)

    def finish_saving(self) -> None:
        """All ranks wait for the last checkpoint, for as long as it is getting on."""
        self.loop.world.activity.begin(Activity.SAVING, self.loop.done)
        with self.loop.world.without_timeout():
            if self.saver:
                self.saver.wait()

    def inspect(self) -> None:
        """Evaluate and sample if either is due. They follow the save, so a resume repeats them for its first step."""
        manifest, loop = self.manifest, self.loop
        if manifest.eval and self._due(manifest.eval.every):
            metrics = self._evaluate(use_ema=manifest.uses_ema(manifest.eval.weights))
            if metrics and self.reporter:
                self.reporter.log_evaluation(loop.done, metrics, self.on_samples.names if self.on_samples else ())
            if metrics and manifest.checkpoint.best and self.best.offer(loop.done, metrics):
                self.save()
        if manifest.sample and (self._due(manifest.sample.every) or loop.done in manifest.sample.at_steps):
            with self._generating():
                self._sample(EMA_NETWORK if manifest.uses_ema(manifest.sample.weights) else MAIN)

    def _evaluate(self, *, use_ema: bool) -> dict[str, float] | None:
        """None if the run was told to stop."""
        self.loop.world.activity.begin(Activity.EVALUATING, self.loop.done)
        interrupted = partial(self._stopping, Activity.EVALUATING)
        with self.inference():
            metrics = evaluate(self.loop, use_ema=use_ema, interrupted=interrupted)
        if metrics and self.on_samples:
            with self._generating():
                metrics |= self.on_samples.run(self.loop, EMA_NETWORK if use_ema else MAIN, interrupted)
        return None if self.cut_short else metrics

    @contextlib.contextmanager
    def _generating(self) -> Iterator[None]:
        # A sample may take hours. It is no hang while some layer is being called.
        with self.inference(), register_module_forward_pre_hook(self.loop.world.activity.pulse):
            yield

    def _sample(self, name: str) -> None:
        world, folder = self.loop.world, self.samples / step_folder(self.loop.done)
        generated = generate_on_ranks(self.loop, name, self.requests, partial(self._stopping, Activity.SAMPLING))
        written = [(request.number, request.write(sample, folder)) for request, sample in generated]
        if self.cut_short:
            return
        everyone = sorted(entry for entries in world.gather(written) for entry in entries)
        if world.is_main:
            origin = {"step": self.loop.done, "weights": "ema" if name == EMA_NETWORK else "live"}
            (folder / "index.json").write_json([entry | origin for _, entry in everyone])
        if self.reporter:
            self.reporter.note(sampled=self.loop.done)

    def _due(self, every: int | None) -> bool:
        return self.loop.done == self.loop.loader.steps or (every is not None and self.loop.done % every == 0)

    def _healthy(self) -> bool:
        """Catches up with the device. Whether the last step was no fault; raises after too many in a row."""
        self.monitor.read()
        if self.reporter:
            self.reporter.note(skipped_steps=int(self.loop.loss_scaler.skipped), blow_ups=self.monitor.detector.ongoing)
        return self.loop.loss_scaler.healthy(self.loop.done)

    def _stopping(self, otherwise: Activity) -> bool:
        self.loop.world.activity.begin(Activity.WAITING, self.loop.done)
        self.cut_short = self.loop.world.sum_unless_failed([self.stop.requested])[0] > 0
        self.loop.world.activity.begin(otherwise)
        return self.cut_short

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        # Eagerly, so that these shapes have no say in which kernels training gets.
        eager = torch.compiler.set_stance("force_eager") if self.manifest.train.compile else contextlib.nullcontext()
        self.loop.networks.set_training_mode(False)
        with eager, self.loop.meter.paused():
            yield
        self.loop.networks.set_training_mode(True)

    def _metrics(self, result: StepResult) -> dict[str, Any]:
        loop = self.loop
        metrics: dict[str, Any] = result.totals.named()
        for name, network in loop.networks.trained.items():
            suffix = "" if name == MAIN else f"/{name}"
            rates = network.optimizer.rates(loop.done - 1, loop.loader.steps)
            metrics[f"lr{suffix}"] = next(iter(rates.values()))
            metrics |= {f"lr{suffix}/{group}": rate for group, rate in rates.items() if group}
            metrics[f"grad_norm{suffix}"] = float(result.gradient_norms[name])
            if (decay := network.optimizer.scheduled_decay(loop.done - 1, loop.loader.steps)) is not None:
                metrics[f"weight_decay{suffix}"] = decay
        if loop.formats.compute == "fp16":
            metrics["loss_scale"] = float(loop.loss_scaler.scale)
        metrics["skipped_steps"] = int(loop.loss_scaler.skipped)
        metrics["epoch"] = loop.done / loop.loader.order.steps_per_epoch
        return metrics | loop.meter.figures()
