"""Gives a run's networks their weights: from its newest sound checkpoint, else from where they start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.checkpoint.frozen import frozen_weights, write_frozen
from runner.checkpoint.init_weights import InitWeights, pretrained_beneath
from runner.checkpoint.shard_files import CheckpointReader
from runner.distributed.world import World
from runner.errors import UserError
from runner.hub.assets import KEY, Assets, FrozenEncoderCopy, RunAssets
from runner.hub.revisions import PinnedRevisions
from runner.hub.weights import ChainedWeights, WeightSource
from runner.models.random_init import RandomInit
from runner.plugin import EMA_NETWORK, Manifest
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, CorruptCheckpoint
from runner.runs.run import Run
from runner.train.model_set import ModelSet


@dataclass(frozen=True)
class Restored:
    step: int
    state: dict[str, Any]
    """As in a checkpoint. At step 0 it has only "frozen" and perhaps "pretrained"."""
    damaged: dict[int, str] = field(default_factory=dict)


class Restorer:
    def __init__(self, attempt: Attempt, manifest: Manifest, networks: ModelSet, scratch: Path, world: World) -> None:
        self._attempt, self._networks, self._scratch, self._world = attempt, networks, scratch, world
        self._run, self._manifest = Run(attempt.run_folder), manifest
        self._plans = [plan for name, plan in networks.meta_models.items() if name != EMA_NETWORK]

    def assets(self) -> Assets:
        """These are known, and a start that does not fit is refused, before any network has memory."""
        if (stored := self._run.newest_valid(lambda checkpoint: checkpoint.state()["assets"])[0]) is not None:
            return RunAssets(stored, self._run.folder)
        with _reading_parent():
            start = self._origin[0]
        if start is None or not start.encoders:
            return start.assets if start else {}
        return RunAssets({**start.assets, KEY: self._world.from_main(lambda: self._keep(start))}, self._run.folder)

    def _keep(self, start: InitWeights) -> dict[str, str]:
        with _reading_parent():
            return {
                name: FrozenEncoderCopy.write(self._run.folder, read()).checksum
                for name, read in start.encoders.items()
            }

    def restore(self) -> Restored:
        say = self._world.say
        checkpoint, damaged = self._run.newest_valid(self._resume_everywhere)
        for step, reason in damaged.items():
            say(f"The checkpoint of step {step} is damaged and is passed over: {reason}.")
        if checkpoint:
            say(f"Resuming from step {checkpoint.step}.")
            return Restored(checkpoint.step, checkpoint.state(), damaged)
        if self._attempt.number > 1:
            say("This run has never saved a checkpoint, so it begins at step 0.")
        with _reading_parent():
            return Restored(0, self._begin())

    def _resume_everywhere(self, checkpoint: Checkpoint) -> Checkpoint:
        """Ranks read different files, so one alone may find the damage."""
        damage = None
        try:
            frozen = frozen_weights(self._run, checkpoint)
            if not self._networks.materialized:
                self._place(frozen)
            parts = [CheckpointReader(checkpoint, part) for part in ("weights", "ema", "optimizer")]
            self._require_all(checkpoint, parts[0])
            self._networks.load(*parts)
        except CorruptCheckpoint as error:
            damage = str(error)
        for step, reason in self._world.gather((checkpoint.step, damage)):
            if reason:
                raise CorruptCheckpoint(reason)
            if step != checkpoint.step:
                raise RuntimeError(f"Ranks see different newest checkpoints: steps {step} and {checkpoint.step}.")
        return checkpoint

    def _require_all(self, checkpoint: Checkpoint, weights: WeightSource) -> None:
        """A plugin's network may have changed since."""
        own = {key: o.shape for plan in self._networks.meta_models.values() for key, o in plan.changing.items()}
        if changed := own.items() ^ {key: meta.shape for key, meta in weights.meta_tensors.items()}.items():
            raise UserError(f"{checkpoint.folder} does not fit the installed recipe: see {min(changed)[0]}.")

    def _place(self, frozen: WeightSource) -> None:
        try:
            self._networks.place(frozen)
        except CorruptCheckpoint as error:
            raise UserError(f"{error}. Every checkpoint of this run needs that file, so restore it.") from error

    def _begin(self) -> dict[str, Any]:
        networks, (start, pretrained, revisions) = self._networks, self._origin
        buffers = {key for plan in self._plans for key in plan.buffers()}
        parameters = {
            k: o for plan in self._plans for k, o in (plan.changing | plan.frozen).items() if k not in buffers
        }
        given = start.weights if start else ChainedWeights()
        weights = ChainedWeights(given, pretrained, RandomInit(self._manifest, parameters))

        store = self._run.checkpoints.frozen
        own = {k: o for k, o in networks.frozen.items() if k in given.meta_tensors or k not in pretrained.meta_tensors}
        if own:
            self._world.from_main(lambda: write_frozen(self._run, self._attempt, weights, own))
        self._place(ChainedWeights(*([CheckpointReader(store, "weights")] if own else []), pretrained))
        networks.load(weights, start.ema if start else ChainedWeights())
        referred = {"pretrained": revisions.known} if len(own) < len(networks.frozen) else {}
        return {"frozen": store.identity if own else None, **referred}

    @cached_property
    def _origin(self) -> tuple[InitWeights | None, WeightSource, PinnedRevisions]:
        """What step 0 takes its weights from: `init.from`, and beneath that the model's pretrained ones."""
        start = self._start()
        return start, *pretrained_beneath(start, self._plans, self._manifest, self._world)

    def _start(self) -> InitWeights | None:
        if (init := self._manifest.init) is None:
            return None
        return InitWeights.of(self._attempt.read("inputs")["parent"], init, self._manifest, self._scratch, self._world)


@contextmanager
def _reading_parent() -> Iterator[None]:
    try:
        yield
    except CorruptCheckpoint as error:
        raise UserError(
            f"init.from: {error}. Restore it, or choose another init.step. "
            "An earlier stage trains again once its run is removed, with runner rm --force."
        ) from error
