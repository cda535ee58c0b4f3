"""One start of one rank: sets everything up from the stored spec, runs the loop and saves."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

from runner.activity import Activity
from runner.checkpoint.load import Restorer
from runner.checkpoint.save import Saver
from runner.data.index import Summary
from runner.data.order import Order
from runner.distributed.world import World
from runner.errors import Exit, UserError
from runner.hub.assets import Assets, RunAssets
from runner.processes import StopFlag, repeating
from runner.runs.attempt import Attempt, Superseded, package_versions
from runner.runs.divergence import DivergenceDetector
from runner.runs.run import Run
from runner.runs.scratch import Scratch
from runner.train import auto
from runner.train.callbacks import Callbacks
from runner.train.data import DataContext, open_data
from runner.train.evaluation import require_metric
from runner.train.flops import seconds_per_token
from runner.train.kernels import configure_torch, nondeterministic_allowed, set_process_defaults
from runner.train.loader import Loader, counts_of
from runner.train.loop import Loop
from runner.train.meter import Meter
from runner.train.model_set import ModelSet
from runner.train.monitor import StepMonitor
from runner.train.precision import Diverged, LossScaler, PrecisionPolicy
from runner.train.profiling import ProfilerWindow
from runner.train.reporting import Reporter
from runner.train.sample_metrics import SampleEvaluation
from runner.train.sampling import training_requests, write_preview


class Session:
    def __init__(self, attempt: Attempt, scratch: Scratch, world: World) -> None:
        set_process_defaults()
        self.attempt, self.scratch, self.world = attempt, scratch, world
        self.run, stated = Run(attempt.run_folder), attempt.spec.manifest
        self.formats = PrecisionPolicy.choose(stated.precision, world.device)
        before = self.run.last_written("choices") if world.is_main else {}
        self.manifest = auto.decide(stated, self.formats, world, before.get("auto_micro_batch"))
        configure_torch(self.manifest)
        if world.is_main:
            self._record_choices(before)
        self.networks = ModelSet(self.manifest, self.formats, world)
        self.loss_scaler = LossScaler(self.formats, self.manifest.train)

        # Frozen encoders do their work, and leave, before the networks fill the device.
        restorer = Restorer(attempt, self.manifest, self.networks, scratch.folder, world)
        with nondeterministic_allowed():
            loader = self._load_data(restorer.assets())
        with world.without_timeout(), nondeterministic_allowed():
            self.on_samples = self._sample_evaluation(loader)
        if self.manifest.checkpoint.best:
            require_metric(self.manifest.checkpoint.best, loader, self.on_samples.names if self.on_samples else ())
        with world.without_timeout(), nondeterministic_allowed():
            self.requests = training_requests(self.manifest, loader.dataset, self.run.folder, world.device)
        self.restored = restorer.restore()
        self.first_step = self.restored.step
        if self.first_step:
            self.loss_scaler.load(self.restored.state["guard"])
        if self.first_step > loader.steps:
            raise UserError(f"The run is at step {self.first_step}, past the {loader.steps} steps that it is to have.")
        seen = self.restored.state.get("seen", {"samples": self.first_step * self.manifest.train.global_batch})
        parts = (self.networks, loader, self.formats, self.loss_scaler, world, Meter(world.device, **seen))
        self.loop = Loop(self.manifest.seed, loader.objective, *parts)
        if self.manifest.train.compile and 0 < self.first_step < loader.steps:
            self._compile_as_the_first_step_did()
        self.loop.done = self.first_step

    def train(self, stop: StopFlag) -> Exit:
        loop, world = self.loop, self.world
        detector = self._detector()
        with contextlib.ExitStack() as cleanup:
            reporter = saver = None
            if world.is_main:
                reporter = Reporter(self.attempt, loop.done, loop.loader.steps, self.run.last_logged(loop.done))
                reporter.note(skipped_steps=int(self.loss_scaler.skipped), blow_ups=detector.ongoing)
                reporter.flush()
                cleanup.callback(reporter.flush, durable=True)
                cleanup.enter_context(repeating(reporter.flush, 0.25 if self.run.folder.is_local else 2))
            if world.is_main or self.networks.is_sharded:
                buffers = {key for network in self.networks.materialized.values() for key in network.buffers()}
                settings = (self.networks.is_sharded, reporter, self.restored.damaged, self.scratch.mark_saving)
                saver = Saver(self.attempt, world, *settings, buffers=buffers)
                # Also after a failure: a checkpoint that is on its way is worth finishing.
                cleanup.callback(saver.wait)
            constants = {key: value for key, value in self.restored.state.items() if key in ("frozen", "pretrained")}
            constants = {"assets": loop.loader.dataset.assets, **constants}
            best = world.from_main(lambda: self.run.best(loop.done))
            profiler = ProfilerWindow(self.manifest.log.profile * world.is_main, self.run.folder / "profiles")
            cleanup.callback(profiler.close)
            outlets = (reporter, saver, best, profiler, StepMonitor(loop.loader, detector))
            callbacks = Callbacks(
                self.manifest, loop, constants, self.requests, self.run.samples, stop, *outlets, loop.done
            )
            callbacks.on_samples = self.on_samples
            with callbacks.inference():
                loop.meter.seconds_per_token = seconds_per_token(self.manifest, loop)
            if loop.done:
                callbacks.inspect()
            elif world.is_main:
                with nondeterministic_allowed():
                    write_preview(loop.loader, self.run.samples / "first-batch")
            profiler.reach(loop.done)
            try:
                loop.run(callbacks, stop)
            except Exception as error:
                if not isinstance(error, Diverged | Superseded):
                    callbacks.save_before_failing()
                raise
            for line in loop.loader.samples.on_the_fly.summary() if loop.loader.samples.on_the_fly else ():
                print(line)
            callbacks.save()
            callbacks.prune()
            callbacks.finish_saving()
        # torchrun ends all ranks as soon as one exits with 75.
        world.barrier()
        return Exit.FINISHED if loop.done == loop.loader.steps and not callbacks.cut_short else Exit.STOPPED

    def _sample_evaluation(self, loader: Loader) -> SampleEvaluation | None:
        if not (self.manifest.eval and self.manifest.eval.metrics):
            return None
        evaluation = SampleEvaluation(loader, RunAssets(loader.dataset.assets, self.run.folder))
        evaluation.unload()
        return evaluation

    def _detector(self) -> DivergenceDetector:
        if stored := self.restored.state.get("divergence"):
            return DivergenceDetector.load(stored)
        logged = self.run.metrics() if self.first_step and self.world.is_main else []
        return DivergenceDetector.replay(record for record in logged if record["step"] <= self.first_step)

    def _record_choices(self, before: dict[str, Any]) -> None:
        choices = auto.choices(self.manifest, self.world)
        print(f"Training with {', '.join(f'{key} {str(value).lower()}' for key, value in choices.items())}.")
        now: dict[str, Any] = {"choices": choices, "packages": package_versions()}
        if before:
            changed = [
                f"{key} {before[table].get(key)} -> {value}"
                for table in now
                for key, value in now[table].items()
                # An older runner recorded fewer choices.
                if before[table].get(key, None if table == "packages" else value) != value
            ]
            if changed:
                print(f"Results may differ by rounding from an unbroken run's: {', '.join(changed)}.")
        was_auto = self.attempt.spec.manifest.train.micro_batch_is_auto
        self.attempt.write("choices", now | ({"auto_micro_batch": choices["micro_batch"]} if was_auto else {}))

    def _load_data(self, assets: Assets) -> Loader:
        manifest, world = self.manifest, self.world
        summary, train = Summary.load(self.attempt.read("index")), manifest.train
        setting = DataContext(manifest, summary, assets, self.run.cache, self.scratch.folder)
        samples, dataset = open_data(setting, world, partial(self.attempt.write, "cache") if world.is_main else None)
        order = Order(manifest.data, summary, samples.training, samples.groups, train, manifest.seed)
        if order.padding:
            world.say(f"An epoch has {order.steps_per_epoch} steps, in which {order.padding} repeats pad the buckets.")
        return Loader(manifest, manifest.objective.build(manifest), dataset, order, samples, world)

    def _compile_as_the_first_step_did(self) -> None:
        """The compiler tunes its kernels to the first shapes that it sees, so show it those of an unbroken run."""
        buffers = [buffer for network in self.networks.modules.values() for buffer in network.buffers()]
        kept = [buffer.clone() for buffer in buffers]
        work = self.loop.loader[0]
        self.loop.accumulate(work, counts_of(work))
        for network in self.networks.trained.values():
            network.engine.finish_step()
        for buffer, value in zip(buffers, kept, strict=True):
            buffer.copy_(value)
        self.world.activity.begin(Activity.STARTING)
