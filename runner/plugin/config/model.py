"""`[model]`: the main network, the data that it reads, and how its weights are imported and exported."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from runner.plugin.config.sampler import MetricSpec
from runner.plugin.config.spec import Component, ConfigErrors

if TYPE_CHECKING:
    import torch

    from runner.distributed.sequence import SequenceGroup
    from runner.hub.assets import Assets
    from runner.hub.revisions import PinnedRevisions
    from runner.hub.weights import WeightSource
    from runner.plugin.config.data import DataSource
    from runner.plugin.config.manifest import Manifest
    from runner.plugin.data import DataModule
    from runner.storage import Location


Initializer = Callable[["torch.nn.Module", str], None]
"""Initializes one module, given the network and the module's name. Children are initialized before their parents."""


@dataclass(frozen=True)
class Join:
    """Lets a row refer to several other rows of its source by key. Its cell is then the list of their files."""

    column: str
    """The column with the other rows' keys. It holds `none` in a row that has its own file."""
    key: str
    """The column with each row's own key."""
    separator: str
    none: str


@dataclass(frozen=True)
class Column:
    """One input that a model needs from each row of the data."""

    default_name: str
    """The column's name in the data, unless `data.columns` gives another."""
    kind: Literal["text", "verbatim", "json", "audio", "image", "video", "image or video", "array"] = "text"
    """A "text" is stripped and normalized, a "verbatim" one is kept as it is, and a "json" cell is parsed.

    The other kinds give a `File`.
    """
    required: bool = True
    many: bool = False
    """Whether a cell is a list, such as a clip's views or an image's alternative captions."""
    other_names: tuple[str, ...] = ()
    """Other column names that are accepted."""
    may_be_absent: bool = False
    """Whether a file may lack this required column altogether. Where it has the column, every row must fill it."""
    other_media: str = ""
    """Advice to show for data that holds only other kinds of file, if a setting would make the model read those."""
    join: Join | None = None
    by_extension: bool = True
    """Whether a file can fill this column by its extension alone, as in a folder. Turn it off for a second image."""
    if_missing: str = ""
    """Advice to show with a file of this column that does not exist."""

    @property
    def file_kinds(self) -> list[str]:
        """The kinds of file that fill this column by their extension."""
        return self.kind.split(" or ") if self.is_file and self.by_extension else []

    @property
    def is_file(self) -> bool:
        """Whether its cells are files."""
        return self.kind not in ("text", "verbatim", "json")


class ModelSpec(Component):
    """Base class of `[model]`. Implement `build`, `columns` and `data_module`; the other hooks are optional."""

    kind: ClassVar[str] = "model"
    default_objective: ClassVar[str | None] = None
    """The `type` of `[objective]` where the manifest gives none. The table may then be left out."""
    default_sampler: ClassVar[str | None] = None
    """The `type` of `[sample]` where the manifest gives none."""
    buckets_by: ClassVar[tuple[Literal["size", "frames", "length"], ...]] = ()
    """Which keys of `[data.buckets]` apply to its samples."""
    export_formats: ClassVar[tuple[str, ...]] = ()
    """Which of "diffusers", "kohya", "original" and "comfyui" its `export` writes."""
    merged_formats: ClassVar[tuple[str, ...]] = ()
    """The export formats that hold a whole network. A LoRA is merged for these, whatever `exports_adapters` says."""
    default_attention: ClassVar[Literal["flash", "cudnn"]] = "flash"
    """The backend for `train.attention = "auto"`. cuDNN is faster, but builds a new plan for every input shape."""
    static_shapes: ClassVar[bool] = False
    """Whether all training micro-batches have the same shapes. `train.compile` then specializes the blocks on them."""
    blocks_use_autocast: ClassVar[bool] = False
    """Whether the linear layers and convolutions in repeated blocks always run under autocast.

    FSDP then gathers their weights in the compute dtype.
    """

    @abstractmethod
    def build(self) -> torch.nn.Module:
        """Construct the main network on torch's default device, without loading any weights.

        Published weights come from `pretrained_weights`, so that each rank reads only its own shards.
        """

    @abstractmethod
    def columns(self) -> dict[str, Column]:
        """Declare what each row of the data must provide. The keys are the roles under which encoders get the cells."""

    @abstractmethod
    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        """Build the data pipeline. Its frozen encoders run on `device`.

        `assets` are those of the run that this one resumes or starts from, and are empty in a first run.
        """

    def repeated_blocks(self, network: torch.nn.Module) -> list[torch.nn.Module]:
        """Return the transformer blocks or their like. FSDP, compile and activation checkpointing wrap each one."""
        return []

    def initializer(self) -> Initializer | None:
        """Return a function that initializes one module, so that the network can be built on the meta device.

        Without one, each rank builds the whole network in host memory once.
        """
        return None

    def largest_sample(self, data: DataSource) -> Any:
        """Return a dataset sample of the largest shape, for estimating activation memory. None means unknown."""
        return None

    @property
    def has_largest_sample(self) -> bool:
        """Whether `largest_sample` is overridden."""
        return type(self).largest_sample is not ModelSpec.largest_sample

    def sequence_conflict(self, size: int) -> str | None:
        """Say why this model cannot use `parallel.sequence = size`, or return None if it can."""
        return f'a "{self.type}" model cannot split its tokens. Use 1.'

    def split_sequence(self, network: torch.nn.Module, group: SequenceGroup) -> None:
        """Make the network split its tokens among the group's ranks. Called only if `sequence_conflict` allows it."""
        raise NotImplementedError

    def converts_to_fp8(self, name: str, module: torch.nn.Module) -> bool:
        """Whether `precision.fp8` applies to this module. `suits_fp8` checks the sizes."""
        return False

    def pretrained_weights(self, revisions: PinnedRevisions) -> WeightSource | None:
        """Return published weights to start from, named as in the network's state dict.

        Find the files through `revisions`, so that the run records their version. It stores no copy of the frozen ones.
        """
        return None

    @property
    def is_pretrained(self) -> bool:
        """Whether `pretrained_weights` provides the backbone. An override must import no torch and ask no hub."""
        return type(self).pretrained_weights is not ModelSpec.pretrained_weights

    def added_to_pretrained(self) -> list[str]:
        """Return glob patterns of the parameters that the published weights lack. They are randomly initialized."""
        return []

    def adapter_of(self, layer: str) -> str | None:
        """Name the LoRA adapter that spans this linear layer. Layers with the same adapter share their A matrix.

        If a model names any adapter, its other layers are adapted only where `lora.targets` asks for them.
        """
        return None

    def import_adapter(self, weights: WeightSource) -> WeightSource | None:
        """If the file holds a LoRA, return it under this network's layer names, and otherwise None.

        The tensors are `LAYER.lora_A.weight` and `LAYER.lora_B.weight`, with the file's scale multiplied into B. By
        default it reads peft's files, unless `import_weights` is overridden, which is then given every file.
        """
        is_peft = any(name.startswith("base_model.model.") for name in weights.meta_tensors)
        if not is_peft or type(self).import_weights is not ModelSpec.import_weights:
            return None
        from runner.hub.adapter_reading import read_adapter_for

        return read_adapter_for(weights, self.build)

    def import_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        """Rename the tensors of an `init.from` file that another tool wrote to their names in the network."""
        return weights

    def adapt_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        """Make the tensors of any `init.from` fit this model, for example by extending an embedding table."""
        return weights

    def encoder_from(self, parent: ModelSpec) -> str | None:
        """If the `init.from` run's network is a frozen encoder of this model and not its start, name that encoder."""
        return None

    def exports_adapters(self, manifest: Manifest) -> bool:
        """Whether `export` is given this run's LoRA adapters alone, instead of the weights with the adapters merged."""
        return False

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        """Write the main network in one of `export_formats`. `out` is a folder, or for "comfyui" a file."""
        raise NotImplementedError

    def complete_peft_folder(self, manifest: Manifest, assets: Assets, out: Location) -> dict[str, Any]:
        """Add files such as a tokenizer to a `peft` export, and return further entries for its adapter_config.json."""
        return {}

    def default_metrics(self) -> dict[str, MetricSpec]:
        """Return the metrics that `runner eval` computes if the manifest has no `[eval.metrics]`."""
        return {}

    def conflicts_with_parent(self, parent: ModelSpec) -> ConfigErrors:
        """Yield the reasons why this model cannot start from the parent's weights, judged from the configs alone."""
        yield from ()
