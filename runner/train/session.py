"""One rank's work in one start of a run: build everything from the stored spec, run the loop and save."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from runner.activity import Activity
from runner.checkpoint.load import Restorer
from runner.checkpoint.save import NonFiniteWeights, Saver
from runner.data.index import Summary
from runner.data.order import Order
from runner.distributed.world import World
from runner.errors import Exit, UserError
from runner.hub.assets import Assets, RunAssets
from runner.models.helper_adapter import attach_helper
from runner.models.meta_model import build_meta_models
from runner.models.precision import PrecisionPolicy
from runner.plugin import Manifest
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
from runner.train.loader import Loader, local_counts
from runner.train.loop import Loop
from runner.train.meter import Meter
from runner.train.model_set import ModelSet
from runner.train.monitor import StepMonitor
from runner.train.precision import Diverged, LossScaler
from runner.train.profiling import ProfilerWindow
from runner.train.reporting import Reporter
from runner.train.sample_metrics import SampleEvaluation
from runner.train.sampling import training_requests, write_preview

if TYPE_CHECKING:
    from runner.train.compile_cache import CompileCache


class Session:
    """Builds the data loader, the networks and the loop, at the step where the run left off. `train` then runs it."""

    def __init__(self, attempt: Attempt, scratch: Scratch, world: World) -> None:
        set_process_defaults()
        self.attempt, self.scratch, self.world = attempt, scratch, world
        self.run = Run(attempt.run_folder)
        precision = PrecisionPolicy.choose(attempt.spec.manifest.precision, world.device)
        self.manifest = manifest = self._resolve_auto_settings(precision)
        meta_models = build_meta_models(manifest, precision, world.sequence)
        restorer = Restorer(
            attempt=attempt, manifest=manifest, meta_models=meta_models, scratch=scratch.folder, world=world
        )

        # The frozen encoders do their work and are unloaded before the networks take the device's memory.
        with nondeterministic_allowed():
            loader = self._build_loader(restorer.assets())
            with world.without_timeout():
                self.sample_evaluation = self._build_sample_evaluation(loader)
        if manifest.checkpoint.best:
            sample_metrics = self.sample_evaluation.names if self.sample_evaluation else ()
            require_metric(manifest.checkpoint.best, loader, sample_metrics)
        with world.without_timeout(), nondeterministic_allowed():
            self.sample_requests = training_requests(manifest, loader.dataset, self.run.folder, world.device)

        frozen = restorer.frozen_weights()
        attach_helper(meta_models, frozen)
        self.networks = ModelSet(manifest=manifest, meta_models=meta_models, frozen_weights=frozen, world=world)
        self.restored = restorer.restore(self.networks.load)
        self.first_step, state = self.restored.step, self.restored.state
        if self.first_step > loader.steps:
            raise UserError(f"The run is at step {self.first_step}, past the {loader.steps} steps that it should have.")
        seen = state.seen or {"samples": self.first_step * manifest.train.global_batch, "tokens": 0}
        self.loop = Loop(
            seed=manifest.seed,
            objective=loader.objective,
            networks=self.networks,
            loader=loader,
            precision=precision,
            loss_scaler=LossScaler(precision, manifest.train, state.loss_scaler),
            world=world,
            meter=Meter(world.device, samples=seen["samples"], tokens=seen["tokens"]),
            steps_done=self.first_step,
        )
        self.compile_cache = self._load_compile_cache()
        if manifest.train.compile and 0 < self.first_step < loader.steps:
            self._compile_on_the_first_batch()

    def train(self, stop: StopFlag) -> Exit:
        """Train until the last step or a stop request, save a checkpoint, and return the exit code."""
        loop, world = self.loop, self.world
        with self._callbacks(stop) as callbacks:
            with callbacks.inference():
                loop.meter.seconds_per_token = seconds_per_token(self.manifest, loop)
            if loop.steps_done:
                callbacks.evaluate_and_sample()
            elif world.is_main:
                with nondeterministic_allowed():
                    write_preview(loop.loader, self.run.samples / "first-batch")
            callbacks.profiler.update(loop.steps_done)
            try:
                loop.run(callbacks, stop)
            except Exception as error:
                if not isinstance(error, Diverged | NonFiniteWeights | Superseded):
                    callbacks.save_before_failing()
                raise
            if encoders := loop.loader.data.on_the_fly:
                for line in encoders.summary():
                    print(line)
            callbacks.save()
            callbacks.prune()
            callbacks.finish_saving()
        # torchrun kills all ranks as soon as one exits with a nonzero code, as a stopped rank does.
        world.barrier()
        return Exit.FINISHED if loop.steps_done == loop.loader.steps and not callbacks.interrupted else Exit.STOPPED

    @contextlib.contextmanager
    def _callbacks(self, stop: StopFlag) -> Iterator[Callbacks]:
        """Build the callbacks. On exit, also after an error, finish the profile, the checkpoint and the metrics."""
        loop, world, detector = self.loop, self.world, self._divergence_detector()
        with contextlib.ExitStack() as cleanup:
            reporter = saver = None
            if self.compile_cache:
                cleanup.callback(self.compile_cache.close)
            if world.is_main:
                step = loop.steps_done
                reporter = Reporter(
                    self.attempt, step=step, total_steps=loop.loader.steps, last_metrics=self.run.last_logged(step)
                )
                reporter.note(skipped_steps=int(loop.loss_scaler.skipped), blow_ups=detector.ongoing)
                reporter.flush()
                cleanup.callback(reporter.flush, durable=True)
                cleanup.enter_context(repeating(reporter.flush, 0.25 if self.run.folder.is_local else 2))
            if world.is_main or self.networks.is_sharded:
                saver = Saver(
                    attempt=self.attempt,
                    world=world,
                    sharded=self.networks.is_sharded,
                    progress=reporter,
                    mark_busy=self.scratch.mark_saving,
                    corrupt_steps=self.restored.corrupt,
                    buffer_names={key for network in self.networks.materialized.values() for key in network.buffers()},
                )
                cleanup.callback(saver.wait)
            profiler = ProfilerWindow(self.manifest.log.profile if world.is_main else [], self.run.folder / "profiles")
            cleanup.callback(profiler.close)
            yield Callbacks(
                manifest=self.manifest,
                loop=loop,
                stop=stop,
                reporter=reporter,
                monitor=StepMonitor(loop.loader, detector),
                profiler=profiler,
                saver=saver,
                initial_state=replace(self.restored.state, assets=loop.loader.dataset.assets),
                saved_step=loop.steps_done,
                best=world.from_main(lambda: self.run.best(loop.steps_done)),
                sample_requests=self.sample_requests,
                samples_folder=self.run.samples,
                sample_evaluation=self.sample_evaluation,
                update_compile_cache=self.compile_cache.update if self.compile_cache else None,
            )

    def _resolve_auto_settings(self, precision: PrecisionPolicy) -> Manifest:
        """Return the manifest with its "auto" settings resolved for this device, and configure torch for it."""
        previous = self.run.last_written("choices") if self.world.is_main else {}
        manifest = auto.decide(self.attempt.spec.manifest, precision, self.world, previous.get("auto_micro_batch"))
        configure_torch(manifest)
        if self.world.is_main:
            self._record_choices(auto.choices(manifest, self.world), previous)
        return manifest

    def _record_choices(self, choices: dict[str, Any], previous: dict[str, Any]) -> None:
        """Print and store this start's settings and package versions, and say how they differ from the last start's."""
        print(f"Training with {', '.join(f'{key} {str(value).lower()}' for key, value in choices.items())}.")
        current: dict[str, Any] = {"choices": choices, "packages": package_versions()}
        if previous:
            changed = [
                f"{key} {previous[table].get(key)} -> {value}"
                for table in current
                for key, value in current[table].items()
                # A choice that an older version of runner did not record does not count as changed.
                if previous[table].get(key, None if table == "packages" else value) != value
            ]
            if changed:
                print(f"Results may differ by rounding from those of an uninterrupted run: {', '.join(changed)}.")
        was_auto = self.attempt.spec.manifest.train.micro_batch_is_auto
        self.attempt.write("choices", current | ({"auto_micro_batch": choices["micro_batch"]} if was_auto else {}))

    def _build_loader(self, assets: Assets) -> Loader:
        manifest, world = self.manifest, self.world
        summary = Summary.load(self.attempt.read("index"))
        context = DataContext(
            manifest=manifest, summary=summary, assets=assets, cache=self.run.cache, scratch=self.scratch.folder
        )
        data, dataset = open_data(context, world, partial(self.attempt.write, "cache") if world.is_main else None)
        order = Order(manifest.data, summary, data.training, data.groups, manifest.train, manifest.seed)
        if order.padding:
            world.say(
                f"An epoch has {order.steps_per_epoch} steps. {order.padding} repeated samples fill up the last "
                "batches of the buckets."
            )
        objective = manifest.objective.build(manifest)
        return Loader(manifest=manifest, objective=objective, dataset=dataset, order=order, data=data, world=world)

    def _build_sample_evaluation(self, loader: Loader) -> SampleEvaluation | None:
        if not (self.manifest.eval and self.manifest.eval.metrics):
            return None
        evaluation = SampleEvaluation(loader, RunAssets(loader.dataset.assets, self.run.folder))
        evaluation.unload()
        return evaluation

    def _divergence_detector(self) -> DivergenceDetector:
        """Load the detector from the checkpoint. For a checkpoint of an older version, replay the logged losses."""
        if stored := self.restored.state.divergence:
            return DivergenceDetector.load(stored)
        has_logged = self.first_step and self.world.is_main
        return DivergenceDetector.replay(self.run.metric_log().up_to(self.first_step) if has_logged else ())

    def _load_compile_cache(self) -> CompileCache | None:
        if not self.manifest.train.compile or torch.compiler.config.force_disable_caches:
            return None
        # Importing the compiler takes seconds.
        from runner.train.compile_cache import CompileCache

        (cache := CompileCache(self.attempt, self.world)).load()
        return cache

    def _compile_on_the_first_batch(self) -> None:
        """Run forward and backward on the batch of step 0, and discard the gradients and the changes to buffers.

        torch.compile tunes its kernels to the first shapes that it sees. For an exact resume, those must be the
        shapes that an uninterrupted run saw first.
        """
        buffers = [buffer for network in self.networks.modules.values() for buffer in network.buffers()]
        originals = [buffer.clone() for buffer in buffers]
        micro_batches = self.loop.loader[0]
        self.loop.accumulate(micro_batches, local_counts(micro_batches))
        for network in self.networks.trained.values():
            network.engine.finish_step()
        for buffer, original in zip(buffers, originals, strict=True):
            buffer.copy_(original)
        self.world.activity.begin(Activity.STARTING)
