"""A run's weights outside its own resume: for `init.from`, for samples and for export."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from runner.checkpoint.frozen import frozen_weights
from runner.checkpoint.names import as_main, of_main, with_shared_adapters
from runner.checkpoint.shard_files import CheckpointReader
from runner.distributed.world import World
from runner.errors import UserError
from runner.hub.assets import KEY, Assets, FrozenEncoderCopy, RunAssets
from runner.hub.files import open_weights
from runner.hub.lora import is_adapter, matches
from runner.hub.revisions import PinnedRevisions
from runner.hub.weights import ChainedWeights, MergedLora, RenamedWeights, WeightSource, mismatches, read_tensors
from runner.models.meta_model import MetaModel
from runner.plugin import MAIN, Lora, Manifest
from runner.plugin.config.manifest import Init
from runner.runs.checkpoints import Checkpoint
from runner.runs.run import Run
from runner.storage import Location


def chosen_weights(checkpoint: Checkpoint, choice: str) -> str:
    """Either "ema" or "live"."""
    if choice == "ema" and not checkpoint.has("ema"):
        raise UserError(f'{checkpoint.folder} holds no EMA, since the run has no [ema] table. Use "live" weights.')
    return "ema" if choice != "live" and checkpoint.has("ema") else "live"


def trained_weights(run: Run, checkpoint: Checkpoint, which: str) -> WeightSource:
    parts = ("ema", "weights") if which == "ema" else ("weights",)
    stored = ChainedWeights(*(CheckpointReader(checkpoint, part) for part in parts))
    return with_shared_adapters(stored, run.latest().spec.manifest.model)


def all_weights(run: Run, checkpoint: Checkpoint, which: str, lora: Lora | None) -> WeightSource:
    """Trained and frozen. The run's adapters stay apart for a taker with this same `lora`, and are else merged."""
    source = ChainedWeights(trained_weights(run, checkpoint, which), frozen_weights(run, checkpoint))
    own = run.latest().spec.manifest.lora
    if own is None or (lora and (own.rank, own.scale, own.targets) == (lora.rank, lora.scale, lora.targets)):
        return source
    return MergedLora(source, own.scale)


def of_network(network: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    prefix = f"{network}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


@dataclass(frozen=True)
class InitWeights:
    """What `init.from` gives, under a checkpoint's names."""

    label: str
    weights: WeightSource
    ema: WeightSource
    assets: Assets
    encoders: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)
    """The files that the new run is to keep."""
    is_encoder: bool = False
    """Whether the parent gives only an encoder, and no weights."""

    @classmethod
    def of(cls, parent: dict[str, Any], init: Init, manifest: Manifest, scratch: Path, world: World) -> InitWeights:
        """`parent` names a file, or a run and its step."""
        if "file" in parent:
            return cls.from_file(Location.of(parent["file"]), manifest, scratch, world)
        return cls.from_run(parent, init, manifest)

    @classmethod
    def from_run(cls, parent: dict[str, Any], init: Init, manifest: Manifest) -> InitWeights:
        run, lora = Run(Location.of(parent["run"])), manifest.lora
        checkpoint = run.checkpoint(parent["step"])
        label = f"{run.id}, step {checkpoint.step}"
        if init.weights == "ema" and not checkpoint.has("ema"):
            raise UserError(f'init.weights is "ema", but {run.id} has no EMA. Use "live".')
        if name := manifest.model.encoder_from(run.latest().spec.manifest.model):
            encoder = of_main(all_weights(run, checkpoint, chosen_weights(checkpoint, init.weights), None))
            files = {name: lambda: safetensors.torch.save(read_tensors(encoder, encoder.meta_tensors))}
            return cls(label, ChainedWeights(), ChainedWeights(), {}, files, is_encoder=True)
        weights = all_weights(run, checkpoint, "ema" if init.weights == "ema" else "live", lora)
        ema = all_weights(run, checkpoint, "ema", lora) if init.weights == "both" else ChainedWeights()
        assets = RunAssets(checkpoint.state()["assets"], run.folder)
        files = {name: kept.read for name, kept in FrozenEncoderCopy.all_of(assets).items()}
        return cls(label, _adapted(weights, manifest), _adapted(ema, manifest), assets, files)

    @classmethod
    def from_file(cls, file: Location, manifest: Manifest, scratch: Path, world: World) -> InitWeights:
        if manifest.init and manifest.init.weights != "both":
            raise UserError(f"init.weights chooses among a run's weights, but {file} holds only one set. Remove it.")
        copy = scratch / "init-weights"
        with world.without_timeout():
            if not file.is_local and world.local_rank == 0:
                file.fs.get_file(file.uri, str(copy))
        try:
            weights = open_weights(file, copy)
            # A file brings no kept encoder with it.
            assets = {key: value for key, value in weights.assets.items() if key != KEY}
            return cls(
                file.uri,
                _adapted(as_main(manifest.model.import_weights(weights, manifest)), manifest),
                ChainedWeights(),
                assets,
            )
        except UserError as error:
            raise UserError(f"init.from: {error}") from error

    def check(self, meta_models: Iterable[MetaModel], init: Init, beneath: WeightSource) -> list[str]:
        """Refuse any mismatch that `init` does not allow. Says what stays fresh: what `beneath` lacks too."""
        if self.is_encoder:
            return [f"The {', '.join(self.encoders)} comes from {self.label}."]
        notes = [f"Weights come from {self.label}."]
        for meta_model in meta_models:
            name = meta_model.name
            own = of_network(name, meta_model.changing | meta_model.frozen)
            given = of_network(name, {k: v for k, v in self.weights.meta_tensors.items() if k not in meta_model.tied})
            if not given and name != MAIN:
                notes.append(f"The {name} starts fresh: the source has none.")
                continue
            own = {k: o for k, o in own.items() if k in given or f"{name}/{k}" not in beneath.meta_tensors}
            if mistakes := mismatches(own, given, init):
                raise UserError(f"init.from: the weights of {self.label} do not fit the {name}:\n{mistakes}")
            missing = own.keys() - given.keys()
            if fresh := sorted({"the adapters" if is_adapter(key) else key.partition(".")[0] for key in missing}):
                notes.append(f"These start fresh: {', '.join(fresh)}.")
        return notes


def pretrained_beneath(
    start: InitWeights | None, plans: Sequence[MetaModel], manifest: Manifest, world: World
) -> tuple[WeightSource, PinnedRevisions]:
    """The model's pretrained weights, unless `start` has all. Both are checked against the networks, the main first."""
    own, revisions, found = plans[0].changing | plans[0].frozen, PinnedRevisions({}), None
    if any(not is_adapter(key) and not (start and key in start.weights.meta_tensors) for key in own):
        with world.without_timeout():
            found = manifest.model.pretrained_weights(revisions)
    pretrained = as_main(found) if found else ChainedWeights()
    if found:
        added = manifest.model.added_to_pretrained()
        needed = {k: o for k, o in of_network(MAIN, own).items() if k in found.meta_tensors or not matches(k, added)}
        if mistakes := mismatches(needed, found.meta_tensors):
            raise UserError(f"The pretrained weights do not fit the model:\n{mistakes}")
        world.say(f"Pretrained weights come from {', '.join(revisions.known)}.")
    if start and manifest.init:
        world.say(" ".join(start.check(plans, manifest.init, pretrained)))
    return pretrained, revisions


def _adapted(source: WeightSource, manifest: Manifest) -> WeightSource:
    others = RenamedWeights(source, {key: key for key in source.meta_tensors if not key.startswith(f"{MAIN}/")})
    return ChainedWeights(as_main(manifest.model.adapt_weights(of_main(source), manifest)), others)
