"""The kinds of component. Each base class holds the keys that all its types share and says what they must build.

A spec imports its heavy code inside the methods that build, never at the top of its module.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from runner.plugin.config.sampler import MetricSpec
from runner.plugin.config.spec import (
    Component,
    ConfigErrors,
)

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
"""Takes a network and the name of one of its modules, and gives that module its fresh weights. Children come first."""


@dataclass(frozen=True)
class Join:
    """Lets a row stand for several others of its source. Its cell is then the list of their files."""

    column: str
    """Holds the others' keys, or `none` in a row that has its own file."""
    key: str
    """The column with each row's own key."""
    separator: str
    none: str


@dataclass(frozen=True)
class Column:
    """Something that a model needs from each row of the data."""

    default_name: str
    kind: Literal["text", "verbatim", "json", "audio", "image", "video", "array"] = "text"
    """A "text" is stripped and normalised, and a "verbatim" one is left as it is. A "json" cell is the parsed value."""
    required: bool = True
    many: bool = False
    """Whether a cell is a list, such as a clip's views or a picture's alternative captions."""
    other_names: tuple[str, ...] = ()
    may_be_absent: bool = False
    """Whether a file may lack this required column altogether. Where it has the column, every row must fill it."""
    other_media: str = ""
    """The advice for data that holds only other kinds of file, if a setting would make the model read those."""
    join: Join | None = None

    @property
    def is_file(self) -> bool:
        return self.kind not in ("text", "verbatim", "json")


class ModelSpec(Component):
    kind: ClassVar[str] = "model"
    default_sampler: ClassVar[str | None] = None
    buckets_by: ClassVar[tuple[Literal["size", "frames", "length"], ...]] = ()
    """Which keys of `[data.buckets]` its samples can follow."""
    export_formats: ClassVar[tuple[str, ...]] = ()
    """Which of "diffusers", "kohya" and "original" its `export` writes."""
    merged_formats: ClassVar[tuple[str, ...]] = ()
    """Those of them that hold a whole network, so that a LoRA is merged in whatever `exports_adapters` says."""
    default_attention: ClassVar[Literal["flash", "cudnn"]] = "flash"
    """For `train.attention = "auto"`. cuDNN is faster, but plans anew for every shape."""
    blocks_use_autocast: ClassVar[bool] = False
    """Whether the linear layers and convolutions in repeated blocks always run under autocast.

    FSDP then gathers their weights in the compute dtype.
    """

    @abstractmethod
    def build(self) -> torch.nn.Module:
        """The main network, with fresh weights, on torch's default device."""

    @abstractmethod
    def columns(self) -> dict[str, Column]:
        """What each row of the data must give, by role."""

    @abstractmethod
    def data_module(self, data: DataSource, assets: Assets, device: torch.device) -> DataModule:
        """`assets` are those of the run that this one resumes or starts from; a first run has none."""

    def repeated_blocks(self, network: torch.nn.Module) -> list[torch.nn.Module]:
        """The repeated units that are sharded, compiled and recomputed one by one."""
        return []

    def initializer(self) -> Initializer | None:
        """With one, the network is built without memory and filled block by block. Else each rank builds it whole."""
        return None

    def largest_sample(self, data: DataSource) -> Any:
        """One of the data set's samples at the largest shape, for estimating activations. None if it is not known."""
        return None

    @property
    def has_largest_sample(self) -> bool:
        return type(self).largest_sample is not ModelSpec.largest_sample

    def sequence_conflict(self, size: int) -> str | None:
        """Why this model cannot split its tokens among so many processes."""
        return f'a "{self.type}" model cannot split its tokens. Use 1.'

    def split_sequence(self, network: torch.nn.Module, group: SequenceGroup) -> None:
        raise NotImplementedError

    def converts_to_fp8(self, name: str, module: torch.nn.Module) -> bool:
        return False

    def pretrained_weights(self, revisions: PinnedRevisions) -> WeightSource | None:
        """Published weights to start from, by their names in the network. A run does not copy the frozen ones."""
        return None

    @property
    def is_pretrained(self) -> bool:
        """Whether `pretrained_weights` gives the network's backbone. Answering needs neither torch nor the hub."""
        return type(self).pretrained_weights is not ModelSpec.pretrained_weights

    def added_to_pretrained(self) -> list[str]:
        """Patterns of the parameters that the published weights lack, and that start fresh."""
        return []

    def adapter_of(self, layer: str) -> str | None:
        """The name of the LoRA adapter that spans this linear layer. Layers with the same one share their A.

        If a model names any, its other layers are adapted only where `lora.targets` asks.
        """
        return None

    def import_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        """The tensors of an `init.from` file that another tool wrote, under their names in the network."""
        return weights

    def adapt_weights(self, weights: WeightSource, manifest: Manifest) -> WeightSource:
        """The tensors of any `init.from`, made to fit: a table that has grown, say."""
        return weights

    def encoder_from(self, parent: ModelSpec) -> str | None:
        """If such a parent's network is no start for this one, but a frozen encoder: that encoder's name."""
        return None

    def exports_adapters(self, manifest: Manifest) -> bool:
        """Whether `export` takes this run's adapters alone, and not the weights with them merged in."""
        return False

    def export(self, layout: str, weights: WeightSource, manifest: Manifest, out: Location) -> None:
        raise NotImplementedError

    def default_metrics(self) -> dict[str, MetricSpec]:
        """What `runner eval` computes on generated samples where the manifest has no `[eval.metrics]`."""
        return {}

    def conflicts_with_parent(self, parent: ModelSpec) -> ConfigErrors:
        """Reasons, known without building either, why this model cannot take the parent's weights."""
        yield from ()
