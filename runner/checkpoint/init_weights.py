"""Reads weights for purposes other than a resume: `init.from`, `runner sample` and `runner export`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from runner.checkpoint.frozen import frozen_weights
from runner.checkpoint.imported_adapter import ImportedAdapter
from runner.checkpoint.names import as_main, of_main, with_shared_adapters
from runner.checkpoint.shard_files import CheckpointReader
from runner.distributed.world import World
from runner.errors import UserError
from runner.hub.assets import KEY, Assets, FrozenEncoderCopy, RunAssets
from runner.hub.files import PickledFile, WeightsFile, open_weights
from runner.hub.lora import adapters_by_layer, is_adapter, matches
from runner.hub.revisions import PinnedRevisions
from runner.hub.weights import ChainedWeights, MergedLora, RenamedWeights, WeightSource, mismatches, read_tensors
from runner.models.meta_device import build_on_meta, tied_names
from runner.models.meta_model import MetaModel
from runner.plugin import MAIN, Lora, Manifest
from runner.plugin.config.lora import ADAPTER_FILE_KEYS
from runner.plugin.config.manifest import Init
from runner.runs.checkpoints import COMMIT, Checkpoint
from runner.runs.run import Run
from runner.storage import Location


def choose_ema_or_live(checkpoint: Checkpoint, choice: str) -> str:
    """Resolve a `weights` setting to "ema" or "live". The default is the EMA if the checkpoint has one."""
    if choice == "ema" and not checkpoint.has("ema"):
        raise UserError(f'{checkpoint.folder} holds no EMA, since the run has no [ema] table. Use "live" weights.')
    return "ema" if choice != "live" and checkpoint.has("ema") else "live"


def trained_weights(run: Run, checkpoint: Checkpoint, which: str) -> WeightSource:
    """Return the tensors that the run trained. `which` is "ema" or "live"."""
    parts = ("ema", "weights") if which == "ema" else ("weights",)
    stored = ChainedWeights(*(CheckpointReader(checkpoint, part) for part in parts))
    return with_shared_adapters(stored, run.latest().spec.manifest.model)


def all_weights(run: Run, checkpoint: Checkpoint, which: str, lora: Lora | None) -> WeightSource:
    """Return the run's trained and frozen weights.

    Its adapters are merged into the base weights, unless `lora`, the reader's own config, has the same adapters at the
    same scale.
    """
    source = ChainedWeights(trained_weights(run, checkpoint, which), frozen_weights(run, checkpoint))
    manifest = run.latest().spec.manifest
    if manifest.lora is None or _same_adapters(manifest.lora, lora):
        return source
    return MergedLora(_untied_under_adapters(source, manifest), manifest.lora.scale)


def _untied_under_adapters(source: WeightSource, manifest: Manifest) -> WeightSource:
    """Give a layer with a tied weight, such as an output head, a copy of its own to merge its adapter into."""
    adapted = {f"{layer}.weight" for layer in adapters_by_layer(source.meta_tensors)}
    if adapted <= source.meta_tensors.keys():
        return source
    tied = {f"{MAIN}/{name}": f"{MAIN}/{first}" for name, first in tied_names(build_on_meta(manifest, MAIN)).items()}
    return ChainedWeights(source, RenamedWeights(source, {name: tied[name] for name in adapted & tied.keys()}))


def _same_adapters(one: Lora | None, other: Lora | None) -> bool:
    keys = (*ADAPTER_FILE_KEYS, "scale")
    return bool(one and other and all(getattr(one, key) == getattr(other, key) for key in keys))


def inherited_base(run: Run) -> str | None:
    """Return the run or file that gave this run's frozen weights, unless they are the model's pretrained ones.

    A parent whose adapters the run went on training passes on its own answer.
    """
    manifest, parent = run.latest().spec.manifest, run.last_written("inputs").get("parent")
    if not (parent and (run.checkpoints.frozen.folder / COMMIT).exists()):
        return None
    if not of_main(CheckpointReader(run.checkpoints.frozen, "weights")).meta_tensors:
        return None
    if "file" in parent:
        return parent["file"]
    parent_run = Run(Location.of(parent["run"]))
    if parent_run.attempts():
        before = parent_run.latest().spec.manifest
        if _same_adapters(before.lora, manifest.lora) and not before.train.only:
            return inherited_base(parent_run)
    return f"{parent_run.id}, step {parent['step']}"


def of_network(network: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Select one network's tensors from a mapping by checkpoint name, under their names in that network."""
    prefix = f"{network}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def open_on_each_node(file: Location, copy: Path, world: World) -> WeightsFile | PickledFile:
    """Open a file of weights. Each node first downloads a remote one to `copy`. All ranks call this together."""
    with world.without_timeout():
        if not file.is_local and world.local_rank == 0:
            file.fs.get_file(file.uri, str(copy))
    return open_weights(file, copy)


@dataclass(frozen=True)
class InitWeights:
    """The weights and assets that `init.from` provides, under checkpoint names."""

    label: str
    """Describes the source in messages."""
    weights: WeightSource
    ema: WeightSource
    assets: Assets
    encoders: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)
    """Functions that read the frozen encoders' files, by name. The new run stores its own copies."""
    is_encoder: bool = False
    """Whether the parent's network becomes a frozen encoder of this run, and provides no initial weights."""
    is_adapter_file: bool = False
    """Whether the source is another tool's adapter, which is not expected to hold the base model."""
    is_merged: bool = False
    """Whether the parent's adapters became part of the frozen weights, under new adapters."""

    @classmethod
    def of(
        cls, parent: dict[str, Any], init: Init, manifest: Manifest, main: MetaModel, scratch: Path, world: World
    ) -> InitWeights:
        """Open the source that `parent` names: a file, or a run and its step."""
        if "file" in parent:
            return cls.from_file(Location.of(parent["file"]), manifest, main, scratch, world)
        return cls.from_run(parent, init, manifest)

    @classmethod
    def from_run(cls, parent: dict[str, Any], init: Init, manifest: Manifest) -> InitWeights:
        run, lora = Run(Location.of(parent["run"])), manifest.lora
        checkpoint = run.checkpoint(parent["step"])
        label = f"{run.id}, step {checkpoint.step}"
        if init.weights == "ema" and not checkpoint.has("ema"):
            raise UserError(f'init.weights is "ema", but {run.id} has no EMA. Use "live".')
        if name := manifest.model.encoder_from(run.latest().spec.manifest.model):
            encoder = of_main(all_weights(run, checkpoint, choose_ema_or_live(checkpoint, init.weights), None))
            files = {name: lambda: safetensors.torch.save(read_tensors(encoder, encoder.meta_tensors))}
            return cls(label, ChainedWeights(), ChainedWeights(), {}, files, is_encoder=True)
        weights = all_weights(run, checkpoint, "ema" if init.weights == "ema" else "live", lora)
        ema = all_weights(run, checkpoint, "ema", lora) if init.weights == "both" else ChainedWeights()
        assets = RunAssets(checkpoint.state()["assets"], run.folder)
        files = {name: encoder_copy.read for name, encoder_copy in FrozenEncoderCopy.all_of(assets).items()}
        is_merged = lora is not None and isinstance(weights, MergedLora)
        return cls(label, _adapted(weights, manifest), _adapted(ema, manifest), assets, files, is_merged=is_merged)

    @classmethod
    def from_file(cls, file: Location, manifest: Manifest, main: MetaModel, scratch: Path, world: World) -> InitWeights:
        if manifest.init and manifest.init.weights != "both":
            raise UserError(f"init.weights chooses among a run's weights, but {file} holds only one set. Remove it.")
        try:
            stored = open_on_each_node(file, scratch / "init-weights", world)
            # An exported file does not contain its run's frozen encoders.
            assets = {key: value for key, value in stored.assets.items() if key != KEY}
            adapter = ImportedAdapter.read(stored, manifest.model)
            imported = adapter.fitted(main, manifest) if adapter else manifest.model.import_weights(stored, manifest)
            weights = _adapted(as_main(imported), manifest)
            return cls(file.uri, weights, ChainedWeights(), assets, is_adapter_file=adapter is not None)
        except UserError as error:
            raise UserError(f"init.from: {error}") from error

    def check(self, meta_models: Iterable[MetaModel], init: Init, pretrained: WeightSource) -> list[str]:
        """Reject any mismatch with the networks that `init` does not allow, and return lines for the log.

        They list what is randomly initialized, because neither this source nor `pretrained` has it.
        """
        if self.is_encoder:
            return [f"The {', '.join(self.encoders)} comes from {self.label}."]
        notes = [f"Weights come from {self.label}."]
        if self.is_merged:
            notes.append(
                "Warning: [lora] differs from that run's, so its adapters are merged into the frozen weights, and an "
                "exported adapter will not contain them. To go on training them at a larger rank or on more layers, "
                "export them with --format peft, and give that file to init.from."
            )
        for meta_model in meta_models:
            name = meta_model.name
            self._require_equal(meta_model.tied)
            expected = of_network(name, meta_model.changing | meta_model.frozen)
            provided = of_network(
                name, {key: meta for key, meta in self.weights.meta_tensors.items() if key not in meta_model.tied}
            )
            if not provided and name != MAIN:
                notes.append(f"The {name} is randomly initialized, since the source has no weights for it.")
                continue
            expected = {
                key: meta
                for key, meta in expected.items()
                if key in provided or f"{name}/{key}" not in pretrained.meta_tensors
            }
            if self.is_adapter_file and not pretrained.meta_tensors:
                notes.append("Warning: the file holds only an adapter, and the base model has random weights.")
                expected = {key: meta for key, meta in expected.items() if key in provided or is_adapter(key)}
            if problems := mismatches(expected, provided, init):
                raise UserError(f"init.from: the weights of {self.label} do not fit the {name}:\n{problems}")
            missing = expected.keys() - provided.keys()
            if fresh := sorted({"the adapters" if is_adapter(key) else key.partition(".")[0] for key in missing}):
                notes.append(f"These are randomly initialized: {', '.join(fresh)}.")
        return notes

    def _require_equal(self, tied: Mapping[str, str]) -> None:
        """Raise `UserError` if the source has different values for two names that the model ties."""
        metas = self.weights.meta_tensors
        for pair in tied.items():
            is_comparable = all(key in metas and not is_adapter(key) for key in pair)
            if is_comparable and not torch.equal(*read_tensors(self.weights, {k: metas[k] for k in pair}).values()):
                one, other = (key.partition("/")[2] for key in pair)
                raise UserError(
                    f"init.from: the model ties {one} to {other}, but they differ in {self.label}. Untie them, "
                    "which for a transformers model is model.config.tie_word_embeddings = false."
                )


def checked_pretrained_weights(
    init_weights: InitWeights | None, meta_models: Sequence[MetaModel], manifest: Manifest, world: World
) -> tuple[WeightSource, PinnedRevisions]:
    """Return the model's pretrained weights under checkpoint names, and their pinned revisions.

    They are not fetched if `init_weights` already provides every tensor. Both sources are checked against
    `meta_models`, the first of which is the main network.
    """
    expected, revisions, found = meta_models[0].changing | meta_models[0].frozen, PinnedRevisions({}), None
    if any(not is_adapter(key) and not (init_weights and key in init_weights.weights.meta_tensors) for key in expected):
        with world.without_timeout():
            found = manifest.model.pretrained_weights(revisions)
    pretrained = as_main(found) if found else ChainedWeights()
    if found:
        added = manifest.model.added_to_pretrained()
        needed = {
            key: meta
            for key, meta in of_network(MAIN, expected).items()
            if key in found.meta_tensors or not matches(key, added)
        }
        if problems := mismatches(needed, found.meta_tensors):
            is_plugin = not type(manifest.model).__module__.startswith("runner.")
            advice = "\nIn the plugin's pretrained_weights(), RenamedWeights can rename or drop tensors." * is_plugin
            raise UserError(f"The pretrained weights do not fit the model:\n{problems}{advice}")
        world.say(f"Pretrained weights come from {', '.join(revisions.known) or 'the recipe'}.")
    if init_weights and manifest.init:
        world.say(" ".join(init_weights.check(meta_models, manifest.init, pretrained)))
    return pretrained, revisions


def _adapted(source: WeightSource, manifest: Manifest) -> WeightSource:
    """Pass the main network's tensors through the model's `adapt_weights`."""
    others = RenamedWeights(source, {key: key for key in source.meta_tensors if not key.startswith(f"{MAIN}/")})
    return ChainedWeights(as_main(manifest.model.adapt_weights(of_main(source), manifest)), others)
