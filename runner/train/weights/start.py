"""A run's weights outside its own resume: for `init.from`, for samples and for export."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from runner.data.interfaces import Assets
from runner.errors import UserError, listing
from runner.manifest.kinds import MAIN
from runner.manifest.schema import Init, Lora
from runner.parallel.world import World
from runner.runs.checkpoints import Checkpoint
from runner.runs.run import Run
from runner.storage import Location
from runner.train.networks.adapters import is_adapter, matches
from runner.train.networks.blueprint import Blueprint
from runner.train.weights.file import WeightsFile
from runner.train.weights.frozen import frozen_weights
from runner.train.weights.sources import Layered, Merged, Source
from runner.train.weights.stored import Stored


def chosen_weights(checkpoint: Checkpoint, choice: str) -> str:
    """Either "ema" or "live"."""
    if choice == "ema" and not checkpoint.has("ema"):
        raise UserError(f'{checkpoint.folder} holds no EMA, since the run has no [ema] table. Use "live" weights.')
    return "ema" if choice != "live" and checkpoint.has("ema") else "live"


def all_weights(run: Run, checkpoint: Checkpoint, which: str, lora: Lora | None) -> Source:
    """Trained and frozen. The run's adapters stay apart for a taker with this same `lora`, and are else merged."""
    parts = ("ema", "weights") if which == "ema" else ("weights",)
    source = Layered(*(Stored(checkpoint, part) for part in parts), frozen_weights(run, checkpoint))
    own = run.latest().spec.manifest.lora
    if own is None or (lora and (own.rank, own.scale, own.targets) == (lora.rank, lora.scale, lora.targets)):
        return source
    return Merged(source, own.scale)


def of_network(network: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    prefix = f"{network}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class Start:
    """What `init.from` gives, under a checkpoint's names."""

    label: str
    weights: Source
    ema: Source
    assets: Assets

    @classmethod
    def from_run(cls, parent: dict[str, Any], init: Init, lora: Lora | None) -> Start:
        run = Run(Location.of(parent["run"]))
        checkpoint = run.checkpoint(parent["step"])
        if init.weights == "ema" and not checkpoint.has("ema"):
            raise UserError(f'init.weights is "ema", but {run.id} has no EMA. Use "live".')
        weights = all_weights(run, checkpoint, "ema" if init.weights == "ema" else "live", lora)
        ema = all_weights(run, checkpoint, "ema", lora) if init.weights == "both" else Layered()
        return cls(f"{run.id}, step {checkpoint.step}", weights, ema, checkpoint.state()["assets"])

    @classmethod
    def from_file(cls, file: Location, init: Init, scratch: Path, world: World) -> Start:
        if init.weights != "both":
            raise UserError(f"init.weights chooses among a run's weights, but {file} holds only one set. Remove it.")
        copy = scratch / "init.safetensors"
        with world.without_timeout():
            if not file.is_local and world.local_rank == 0:
                file.fs.get_file(file.uri, str(copy))
        weights = WeightsFile(file, copy)
        return cls(file.uri, weights, Layered(), weights.assets)

    def check(self, blueprints: Iterable[Blueprint], init: Init) -> list[str]:
        """Refuse any mismatch that `init` does not allow. Says what stays fresh."""
        notes = [f"Weights come from {self.label}."]
        for blueprint in blueprints:
            name = blueprint.name
            own = of_network(name, blueprint.changing | blueprint.frozen)
            given = of_network(name, {k: v for k, v in self.weights.outlines.items() if k not in blueprint.tied})
            if not given and name != MAIN:
                notes.append(f"The {name} starts fresh: the source has none.")
                continue
            self._refuse_mismatches(name, own, given, init)
            missing = own.keys() - given.keys()
            if fresh := sorted({"the adapters" if is_adapter(key) else key.partition(".")[0] for key in missing}):
                notes.append(f"These start fresh: {', '.join(fresh)}.")
        return notes

    def _refuse_mismatches(self, network: str, own: dict[str, Tensor], given: dict[str, Tensor], init: Init) -> None:
        shared = [key for key in own if key in given]
        mistakes = [
            *(
                f"{key} is {list(given[key].shape)} there and {list(own[key].shape)} here"
                for key in shared
                if given[key].shape != own[key].shape
            ),
            *(
                f"{key} is missing there (see init.allow_missing)"
                for key in own
                if key not in given and not is_adapter(key) and not matches(key, init.allow_missing)
            ),
            *(
                f"{key} has no place here (see init.allow_unused)"
                for key in given
                if key not in own and not matches(key, init.allow_unused)
            ),
            *([] if shared else ["no tensor has the same name in both"]),
        ]
        if mistakes:
            raise UserError(
                f"init.from: the weights of {self.label} do not fit the {network}:\n{listing(mistakes, 20)}"
            )
