"""Weights outside a run's own resume: the single-file format, and `init.from`."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

import safetensors.torch

from runner.data.interfaces import Assets
from runner.errors import UserError, listing
from runner.manifest.kinds import MAIN
from runner.manifest.schema import Init, Manifest
from runner.parallel.engine import NamedTensors
from runner.runs.attempt import require_known_format
from runner.runs.checkpoints import Checkpoint, Damaged
from runner.runs.run import Run
from runner.storage import Location
from runner.train.networks import NetworkSet, of_network, under
from runner.train.optimizer import matches
from runner.train.saving import read_tensors

FORMAT = 1
_METADATA_KEY = "runner"


def write_weights_file(weights: NamedTensors, manifest: Manifest, assets: Assets, out: Location) -> None:
    """Equal weights give equal bytes: the header names no run and no time."""
    if out.is_local and os.path.isdir(out.uri):
        raise UserError(f"This format is one file, but {out} is a folder. Name a file such as model.safetensors.")
    header = json.dumps({"format": FORMAT, "model": manifest.model.dump(), "assets": assets}, sort_keys=True)
    out.write(safetensors.torch.save(weights, {_METADATA_KEY: header}), durable=True)


def main_weights(checkpoint: Checkpoint, choice: str) -> tuple[NamedTensors, str]:
    """The main network's tensors, and whether they are the "ema" or the "live" ones."""
    if choice == "ema" and not checkpoint.has("ema"):
        raise UserError(f'{checkpoint.folder} holds no EMA, since the run has no [ema] table. Use "live" weights.')
    ema = choice != "live" and checkpoint.has("ema")
    return of_network(MAIN, read_tensors(checkpoint, "ema" if ema else "weights")), "ema" if ema else "live"


@dataclass(frozen=True)
class Start:
    """What `init.from` gives, under a checkpoint's names."""

    label: str
    weights: NamedTensors
    ema: NamedTensors
    assets: Assets

    @classmethod
    def read(cls, parent: dict[str, Any], init: Init) -> Start:
        if "file" in parent:
            return cls._from_file(Location.of(parent["file"]), init)
        run = Run(Location.of(parent["run"]))
        checkpoint = run.checkpoint(parent["step"])
        try:
            weights = read_tensors(checkpoint, "weights")
            ema = {} if init.weights == "live" else read_tensors(checkpoint, "ema")
            assets = checkpoint.state()["assets"]
        except Damaged as error:
            raise UserError(f"init.from: {error}. Restore it, or remove that run: runner rm {run.id}") from error
        if init.weights == "ema":
            if not ema:
                raise UserError(f'init.weights is "ema", but {run.id} has no EMA. Use "live".')
            weights |= ema
        return cls(f"{run.id}, step {checkpoint.step}", weights, ema, assets)

    @classmethod
    def _from_file(cls, file: Location, init: Init) -> Start:
        if init.weights != "both":
            raise UserError(f"init.weights chooses among a run's weights, but {file} holds only one set. Remove it.")
        data = file.read()
        try:
            weights = safetensors.torch.load(data)
        except safetensors.SafetensorError as error:
            raise UserError(f"init.from: {file} is no sound safetensors file: {error}") from error
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
        header = {"format": FORMAT, "assets": {}} | json.loads(metadata.get(_METADATA_KEY, "{}"))
        require_known_format(header, FORMAT, file)
        return cls(file.uri, under(MAIN, weights), {}, header["assets"])

    def apply(self, networks: NetworkSet, init: Init) -> list[str]:
        """Load the weights, refusing any mismatch that `init` does not allow. Says what stays fresh."""
        notes = [f"Weights come from {self.label}."]
        for name, network in networks.trained.items():
            own, given = network.engine.state(), of_network(name, self.weights)
            if not given and name != MAIN:
                notes.append(f"The {name} starts fresh: the source has none.")
                continue
            self._refuse_mismatches(name, own, given, init)
            network.engine.load(own | {key: given[key] for key in own.keys() & given.keys()})
            if fresh := sorted({key.partition(".")[0] for key in own.keys() - given.keys()}):
                notes.append(f"These start fresh: {', '.join(fresh)}.")
        if networks.ema:
            live, averaged = networks.trained[MAIN].engine.state(), of_network(MAIN, self.ema)
            networks.ema.module.load_state_dict({key: averaged.get(key, tensor) for key, tensor in live.items()})
        return notes

    def _refuse_mismatches(self, network: str, own: NamedTensors, given: NamedTensors, init: Init) -> None:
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
                if key not in given and not matches(key, init.allow_missing)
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
