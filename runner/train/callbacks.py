"""What happens between steps: logging, checkpointing, evaluation and sampling."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from runner.activity import Activity
from runner.checkpoint.save import Saver
from runner.checkpoint.state import TrainingState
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
from runner.train.sampling import SampleRequest, generate_on_ranks

_BETWEEN_STEPS = (Activity.LOADING, Activity.WAITING, Activity.LOGGING, Activity.EVALUATING, Activity.SAMPLING)
_EMERGENCY_SAVE_SECONDS = 30
"""How long a failing rank waits for the other ranks to join a sharded save."""


@dataclass(kw_only=True)
class Callbacks:
    """Decides after each step whether to log, save, evaluate or sample. Every rank runs it."""

    manifest: Manifest
    loop: Loop
    stop: StopFlag
    reporter: Reporter | None
    """Only rank 0 has one."""
    monitor: StepMonitor
    profiler: ProfilerWindow
    saver: Saver | None
    """None on a rank that writes no shards."""
    initial_state: TrainingState
    """Its assets and its references to the frozen weights go into every checkpoint unchanged."""
    saved_step: int
    best: Best
    sample_requests: list[SampleRequest]
    samples_folder: Location
    sample_evaluation: SampleEvaluation | None
    update_compile_cache: Callable[[], None] | None = None
    interrupted: bool = field(default=False, init=False)
    """Whether a stop request interrupted the last step's evaluation or sampling."""
    _saved_time: float = field(default_factory=time.monotonic, init=False)
    _prune_after_step: int | None = field(default=None, init=False)
    """The step of the newest checkpoint, until the older ones have been pruned."""

    def wants_save(self) -> bool:
        minutes = self.manifest.checkpoint.every_minutes
        return minutes is not None and time.monotonic() - self._saved_time >= 60 * minutes

    def after_step(self, step: int, result: StepResult, *, save: bool) -> None:
        """Run whatever is due after `step`, counted from 1. `save` says that some rank's clock asks for a save."""
        manifest = self.manifest
        self.loop.world.activity.begin(Activity.LOGGING)
        self.profiler.update(step)
        self.monitor.add(step, result)
        if self.update_compile_cache:
            self.update_compile_cache()
        if self.reporter:
            self.reporter.stepped(step)
        if self.saver:
            self.saver.raise_if_failed()
            if not (self.saver.has_reserved or self.saver.is_writing):
                self.saver.reserve(self.loop.networks.state())
        if self._is_due(manifest.log.every) or (manifest.eval and self._is_due(manifest.eval.every)):
            if self.reporter:
                self.reporter.log_step(step, self._metrics(result))
            self._check_health()
        # Pruning lags one step behind saving: only this step's loss shows whether the saved weights are usable.
        if self._prune_after_step and self._check_health():
            self.prune()
        if step == self.loop.loader.steps:
            self._check_health()
            self.loop.loss_scaler.require_progress(step)
            self.save()
        elif manifest.checkpoint.is_milestone(step) or (
            (save or self._is_due(manifest.checkpoint.every)) and self._check_health()
        ):
            self.save()
        self.evaluate_and_sample()

    def save(self) -> None:
        """Wait for the previous checkpoint and start saving the current step, unless it is already saved."""
        if self.loop.steps_done == self.saved_step:
            return
        self.finish_saving()
        self._start_saving()

    def _start_saving(self) -> None:
        loop = self.loop
        # Nothing is pruned while steps are non-finite, since the older checkpoints may be the only good ones.
        self._prune_after_step = loop.steps_done if self._check_health() else None
        self.saved_step, self._saved_time = loop.steps_done, time.monotonic()
        if self.saver:
            state = replace(
                self.initial_state,
                loss_scaler=loop.loss_scaler.state(),
                seen={"samples": loop.meter.samples, "tokens": loop.meter.tokens},
                divergence=self.monitor.detector.state(),
            )
            self.saver.save(loop.steps_done, loop.networks.state(), state)

    def prune(self) -> None:
        """Remove the old checkpoints that the last save has replaced."""
        step, self._prune_after_step = self._prune_after_step, None
        if step and self.saver:
            self.saver.prune(step, self.best.step, self.monitor.detector.blow_ups)

    def save_before_failing(self) -> None:
        """Try to save after an error between steps, when the weights and the optimizer state are consistent.

        A sharded checkpoint is saved only if all ranks arrive here in time.
        """
        loop = self.loop
        if loop.world.activity.doing not in _BETWEEN_STEPS or loop.steps_done == self.saved_step or not self.saver:
            return
        # An error in this save must not hide the original one.
        with contextlib.suppress(Exception):
            self.saver.mark_busy(True)
            self.saver.wait()
            # The write that just finished has cleared the mark.
            self.saver.mark_busy(True)
            if self._check_health() and (not self.saver.sharded or loop.world.all_arrive(_EMERGENCY_SAVE_SECONDS)):
                self._start_saving()
                self.saver.wait()
                loop.world.say(f"Saved step {loop.steps_done} before failing.")
        self.saver.mark_busy(False)

    def finish_saving(self) -> None:
        """Make all ranks wait for the last checkpoint, with no timeout as long as it makes progress."""
        self.loop.world.activity.begin(Activity.SAVING, self.loop.steps_done)
        with self.loop.world.without_timeout():
            if self.saver:
                self.saver.wait()

    def evaluate_and_sample(self) -> None:
        """Evaluate and sample if they are due. Both come after the save, so a resume repeats them for its step."""
        manifest, step = self.manifest, self.loop.steps_done
        if manifest.eval and self._is_due(manifest.eval.every):
            metrics = self._evaluate(use_ema=manifest.uses_ema(manifest.eval.weights))
            if metrics and self.reporter:
                sample_metrics = self.sample_evaluation.names if self.sample_evaluation else ()
                self.reporter.log_evaluation(step, metrics, also_shown=sample_metrics)
            if metrics and manifest.checkpoint.best and self.best.update(step, metrics):
                self.save()
        if manifest.sample and (self._is_due(manifest.sample.every) or step in manifest.sample.at_steps):
            with self._generating():
                self._sample(EMA_NETWORK if manifest.uses_ema(manifest.sample.weights) else MAIN)

    def _evaluate(self, *, use_ema: bool) -> dict[str, float] | None:
        """Return the held-out metrics, or None if a stop request interrupted the evaluation."""
        self.loop.world.activity.begin(Activity.EVALUATING, self.loop.steps_done)
        interrupted = partial(self._any_rank_stopping, Activity.EVALUATING)
        with self.inference():
            metrics = evaluate(self.loop, use_ema=use_ema, interrupted=interrupted)
        if metrics and self.sample_evaluation:
            with self._generating():
                metrics |= self.sample_evaluation.run(self.loop, EMA_NETWORK if use_ema else MAIN, interrupted)
        return None if self.interrupted else metrics

    def _sample(self, network: str) -> None:
        world, step = self.loop.world, self.loop.steps_done
        folder, interrupted = (
            self.samples_folder / step_folder(step),
            partial(self._any_rank_stopping, Activity.SAMPLING),
        )
        generated = generate_on_ranks(self.loop, network, self.sample_requests, interrupted)
        written = [(request.number, request.write(sample, folder)) for request, sample in generated]
        if self.interrupted:
            return
        all_written = sorted(entry for entries in world.gather(written) for entry in entries)
        if world.is_main:
            origin = {"step": step, "weights": "ema" if network == EMA_NETWORK else "live"}
            (folder / "index.json").write_json([entry | origin for _, entry in all_written])
        if self.reporter:
            self.reporter.note(sampled=step)

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        """Switch to eval mode and eager execution, and leave the time out of the throughput metrics."""
        # Compiling here would let the shapes of inference change which kernels training uses.
        eager = torch.compiler.set_stance("force_eager") if self.manifest.train.compile else contextlib.nullcontext()
        self.loop.networks.set_training_mode(False)
        with eager, self.loop.meter.paused():
            yield
        self.loop.networks.set_training_mode(True)

    @contextlib.contextmanager
    def _generating(self) -> Iterator[None]:
        # One sample may take hours, so every module call tells hang detection that the rank is alive.
        with self.inference(), register_module_forward_pre_hook(self.loop.world.activity.pulse):
            yield

    def _is_due(self, every: int | None) -> bool:
        """Return whether the current step is a multiple of `every`, or the last step."""
        step = self.loop.steps_done
        return step == self.loop.loader.steps or (every is not None and step % every == 0)

    def _check_health(self) -> bool:
        """Sync with the device, and return whether the last step was healthy. Raise after too many bad steps."""
        self.monitor.read()
        if self.reporter:
            self.reporter.note(skipped_steps=int(self.loop.loss_scaler.skipped), blow_ups=self.monitor.detector.ongoing)
        return self.loop.loss_scaler.check_health(self.loop.steps_done)

    def _any_rank_stopping(self, next_activity: Activity) -> bool:
        """All-reduce the stop flag."""
        world = self.loop.world
        world.activity.begin(Activity.WAITING, self.loop.steps_done)
        self.interrupted = world.sum_unless_failed([self.stop.requested])[0] > 0
        world.activity.begin(next_activity)
        return self.interrupted

    def _metrics(self, result: StepResult) -> dict[str, Any]:
        loop = self.loop
        metrics: dict[str, Any] = result.totals.to_metrics()
        for name, network in loop.networks.trained.items():
            suffix = "" if name == MAIN else f"/{name}"
            scheduled = network.optimizer.rates(loop.steps_done - 1, loop.loader.steps)
            learning_rates = {group: lr * network.optimizer.last_step_size for group, lr in scheduled.items()}
            metrics[f"lr{suffix}"] = next(iter(learning_rates.values()))
            metrics |= {f"lr{suffix}/{group}": lr for group, lr in learning_rates.items() if group}
            metrics[f"grad_norm{suffix}"] = float(result.gradient_norms[name])
            if (decay := network.optimizer.scheduled_weight_decay(loop.steps_done - 1, loop.loader.steps)) is not None:
                metrics[f"weight_decay{suffix}"] = decay
        if loop.precision.compute == "fp16":
            metrics["loss_scale"] = float(loop.loss_scaler.scale)
        metrics["skipped_steps"] = int(loop.loss_scaler.skipped)
        metrics["epoch"] = loop.steps_done / loop.loader.order.steps_per_epoch
        return metrics | loop.meter.metrics()
