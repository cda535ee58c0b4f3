"""Gives a run's networks their weights: from its newest sound checkpoint, else from `init.from`, else fresh."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.errors import UserError
from runner.parallel.world import World
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, Damaged
from runner.runs.run import Run
from runner.storage import Location
from runner.train.interfaces import EMA
from runner.train.networks.ensemble import Ensemble
from runner.train.weights.fresh import Fresh
from runner.train.weights.frozen import frozen_weights, write_frozen
from runner.train.weights.sources import Layered, Source
from runner.train.weights.start import Start
from runner.train.weights.stored import Stored


@dataclass(frozen=True)
class Restored:
    step: int
    state: dict[str, Any]
    """As in a checkpoint. At step 0 it has only "assets" and "frozen"."""
    damaged: dict[int, str] = field(default_factory=dict)


class Restorer:
    def __init__(self, attempt: Attempt, networks: Ensemble, scratch: Path, world: World) -> None:
        self._attempt, self._networks, self._scratch, self._world = attempt, networks, scratch, world
        self._run, self._manifest = Run(attempt.run_folder), attempt.spec.manifest

    def restore(self) -> Restored:
        say = self._world.say
        checkpoint, damaged = self._run.newest_sound(self._resume_everywhere)
        for step, reason in damaged.items():
            say(f"The checkpoint of step {step} is damaged and is passed over: {reason}.")
        if checkpoint:
            say(f"Resuming from step {checkpoint.step}.")
            return Restored(checkpoint.step, checkpoint.state(), damaged)
        if self._attempt.number > 1:
            say("This run has never saved a checkpoint, so it begins at step 0.")
        try:
            return Restored(0, self._begin())
        except Damaged as error:
            raise UserError(f"init.from: {error}. Restore it, or remove its run with runner rm.") from error

    def _resume_everywhere(self, checkpoint: Checkpoint) -> Checkpoint:
        """Ranks read different files, so one alone may find the damage."""
        damage = None
        try:
            frozen = frozen_weights(self._run, checkpoint)
            if not self._networks.placed:
                self._place(frozen)
            parts = [Stored(checkpoint, part) for part in ("weights", "ema", "optimizer")]
            self._require_all(checkpoint, parts[0])
            self._networks.load(*parts)
        except Damaged as error:
            damage = str(error)
        for step, reason in self._world.gather((checkpoint.step, damage)):
            if reason:
                raise Damaged(reason)
            if step != checkpoint.step:
                raise RuntimeError(f"Ranks see different newest checkpoints: steps {step} and {checkpoint.step}.")
        return checkpoint

    def _require_all(self, checkpoint: Checkpoint, weights: Source) -> None:
        """A plugin's network may have changed since."""
        own = {key: o.shape for plan in self._networks.blueprints.values() for key, o in plan.changing.items()}
        if changed := own.items() ^ {key: outline.shape for key, outline in weights.outlines.items()}.items():
            raise UserError(f"{checkpoint.folder} does not fit the installed recipe: see {min(changed)[0]}.")

    def _place(self, frozen: Source) -> None:
        try:
            self._networks.place(frozen)
        except Damaged as error:
            raise UserError(f"{error}. Every checkpoint of this run needs that file, so restore it.") from error

    def _begin(self) -> dict[str, Any]:
        networks, world, start = self._networks, self._world, self._start()
        plans = [plan for name, plan in networks.blueprints.items() if name != EMA]
        if start and self._manifest.init:
            world.say(" ".join(start.check(plans, self._manifest.init)))
        buffers = {key for plan in plans for key in plan.buffers()}
        parameters = {k: o for plan in plans for k, o in (plan.changing | plan.frozen).items() if k not in buffers}
        weights = Layered(*([start.weights] if start else []), Fresh(self._manifest, parameters))

        store = self._run.checkpoints.frozen
        if networks.frozen:
            world.from_main(lambda: write_frozen(self._run, self._attempt, weights, networks.frozen))
        self._place(Stored(store, "weights") if networks.frozen else Layered())
        networks.load(weights, start.ema if start else Layered())
        return {"assets": start.assets if start else {}, "frozen": store.identity if networks.frozen else None}

    def _start(self) -> Start | None:
        if (init := self._manifest.init) is None:
            return None
        parent = self._attempt.read("inputs")["parent"]
        if "file" in parent:
            return Start.from_file(Location.of(parent["file"]), init, self._scratch, self._world)
        return Start.from_run(parent, init, self._manifest.lora)
