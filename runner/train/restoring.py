"""Gives a run's networks their weights: from its newest sound checkpoint, else from where they start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.data.interfaces import Assets
from runner.data.pretrained import Pins
from runner.errors import UserError
from runner.manifest.schema import Manifest
from runner.parallel.world import World
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import Checkpoint, Damaged
from runner.runs.run import Run
from runner.train.interfaces import EMA
from runner.train.networks.ensemble import Ensemble
from runner.train.weights.fresh import Fresh
from runner.train.weights.frozen import frozen_weights, write_frozen
from runner.train.weights.kept import KEY, Kept, RunAssets
from runner.train.weights.sources import Layered, Source
from runner.train.weights.start import Start, pretrained_beneath
from runner.train.weights.stored import Stored


@dataclass(frozen=True)
class Restored:
    step: int
    state: dict[str, Any]
    """As in a checkpoint. At step 0 it has only "frozen" and perhaps "pretrained"."""
    damaged: dict[int, str] = field(default_factory=dict)


class Restorer:
    def __init__(self, attempt: Attempt, manifest: Manifest, networks: Ensemble, scratch: Path, world: World) -> None:
        self._attempt, self._networks, self._scratch, self._world = attempt, networks, scratch, world
        self._run, self._manifest = Run(attempt.run_folder), manifest
        self._plans = [plan for name, plan in networks.blueprints.items() if name != EMA]

    def assets(self) -> Assets:
        """These are known, and a start that does not fit is refused, before any network has memory."""
        if (stored := self._run.newest_sound(lambda checkpoint: checkpoint.state()["assets"])[0]) is not None:
            return RunAssets(stored, self._run.folder)
        with _reading_parent():
            start = self._origin[0]
        if start is None or not start.encoders:
            return start.assets if start else {}
        return RunAssets({**start.assets, KEY: self._world.from_main(lambda: self._keep(start))}, self._run.folder)

    def _keep(self, start: Start) -> dict[str, str]:
        with _reading_parent():
            return {name: Kept.write(self._run.folder, read()).checksum for name, read in start.encoders.items()}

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
        with _reading_parent():
            return Restored(0, self._begin())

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
        networks, (start, pretrained, pins) = self._networks, self._origin
        buffers = {key for plan in self._plans for key in plan.buffers()}
        parameters = {
            k: o for plan in self._plans for k, o in (plan.changing | plan.frozen).items() if k not in buffers
        }
        given = start.weights if start else Layered()
        weights = Layered(given, pretrained, Fresh(self._manifest, parameters))

        store = self._run.checkpoints.frozen
        own = {k: o for k, o in networks.frozen.items() if k in given.outlines or k not in pretrained.outlines}
        if own:
            self._world.from_main(lambda: write_frozen(self._run, self._attempt, weights, own))
        self._place(Layered(*([Stored(store, "weights")] if own else []), pretrained))
        networks.load(weights, start.ema if start else Layered())
        referred = {"pretrained": pins.known} if len(own) < len(networks.frozen) else {}
        return {"frozen": store.identity if own else None, **referred}

    @cached_property
    def _origin(self) -> tuple[Start | None, Source, Pins]:
        """What step 0 takes its weights from: `init.from`, and beneath that the model's pretrained ones."""
        start = self._start()
        return start, *pretrained_beneath(start, self._plans, self._manifest, self._world)

    def _start(self) -> Start | None:
        if (init := self._manifest.init) is None:
            return None
        return Start.of(self._attempt.read("inputs")["parent"], init, self._manifest, self._scratch, self._world)


@contextmanager
def _reading_parent() -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise UserError(
            f"init.from: {error}. Restore it, or choose another init.step. "
            "An earlier stage trains again once its run is removed, with runner rm --force."
        ) from error
