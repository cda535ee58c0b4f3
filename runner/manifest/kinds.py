"""The kinds of component. Each base class holds the keys that all its types share and says what they must build.

A spec imports its heavy code inside the methods that build, never at the top of its module.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from runner.manifest.spec import (
    Component,
    Conflicts,
    Count,
    Formerly,
    Natural,
    NonNegative,
    Positive,
    Share,
    Spec,
)

if TYPE_CHECKING:
    import torch

    from runner.data.interfaces import Assets, RowEncoder
    from runner.data.pretrained import Pins
    from runner.launch.launcher import Launcher
    from runner.manifest.schema import Manifest
    from runner.manifest.sources import SourceSpec
    from runner.parallel.engine import Engine
    from runner.parallel.sequence import SequenceGroup
    from runner.parallel.world import World
    from runner.storage import Location
    from runner.train.draws import Slot
    from runner.train.interfaces import Objective, SampleMetric, Sampler
    from runner.train.weights.sources import Source

MAIN = "model"
"""The name of the network that `[model]` describes."""

Weights = Literal["auto", "ema", "live"]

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
    def row_encoder(self, data: SourceSpec, assets: Assets, device: torch.device) -> RowEncoder:
        """`assets` are those of the run that this one resumes or starts from; a first run has none."""

    def repeated_blocks(self, network: torch.nn.Module) -> list[torch.nn.Module]:
        """The repeated units that are sharded, compiled and recomputed one by one."""
        return []

    def initializer(self) -> Initializer | None:
        """With one, the network is built without memory and filled block by block. Else each rank builds it whole."""
        return None

    def largest_sample(self, data: SourceSpec) -> Any:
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

    def pretrained_weights(self, pins: Pins) -> Source | None:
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

    def imported(self, weights: Source, manifest: Manifest) -> Source:
        """The tensors of an `init.from` file that another tool wrote, under their names in the network."""
        return weights

    def adapted(self, weights: Source, manifest: Manifest) -> Source:
        """The tensors of any `init.from`, made to fit: a table that has grown, say."""
        return weights

    def encoder_from(self, parent: ModelSpec) -> str | None:
        """If such a parent's network is no start for this one, but a frozen encoder: that encoder's name."""
        return None

    def exports_adapters(self, manifest: Manifest) -> bool:
        """Whether `export` takes this run's adapters alone, and not the weights with them merged in."""
        return False

    def export(self, layout: str, weights: Source, manifest: Manifest, out: Location) -> None:
        raise NotImplementedError

    def default_metrics(self) -> dict[str, MetricSpec]:
        """What `runner eval` computes on generated samples where the manifest has no `[eval.metrics]`."""
        return {}

    def conflicts_with_parent(self, parent: ModelSpec) -> Conflicts:
        """Reasons, known without building either, why this model cannot take the parent's weights."""
        yield from ()


class ObjectiveSpec(Component):
    kind: ClassVar[str] = "objective"

    @abstractmethod
    def build(self, manifest: Manifest) -> Objective[Any]: ...

    def further_networks(self) -> tuple[str, ...]:
        """The networks that this objective trains beside the main one."""
        return ()

    def frozen_networks(self) -> tuple[str, ...]:
        """Those that it only calls, such as a teacher."""
        return ()

    def build_network(self, name: str, manifest: Manifest) -> torch.nn.Module:
        raise KeyError(name)

    def repeated_blocks(self, name: str, network: torch.nn.Module) -> list[torch.nn.Module]:
        return []

    def initializer(self, name: str) -> Initializer | None:
        return None

    def largest_slot(self, manifest: Manifest) -> Slot:
        """One that takes the most memory, for estimating activations."""
        from runner.train.draws import Slot

        return Slot(0, 1, 0, range(manifest.train.micro_batch))


class SamplerSpec(Component):
    """The keys that a type adds to these are its inputs, which `runner sample --input` sets."""

    kind: ClassVar[str] = "sampler"
    per_prompt: ClassVar[dict[str, str]] = {}
    """Inputs that are lists with one entry for each prompt, each with the single input that its entries set."""

    every: Count | None = None
    """Steps between samples. They are always written at the end."""
    at_steps: Annotated[list[Count], Formerly([])] = Field(default_factory=list)
    """Further steps after which samples are written."""
    prompts: list[str] = Field(default_factory=list)
    """Without any, `count` prompts are taken from the data."""
    count: Annotated[int, Field(ge=1, le=2**20)] = 8
    seed: Natural = 0
    weights: Weights = "auto"
    """Auto is the EMA where there is one."""

    @abstractmethod
    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler: ...

    def inputs_of(self, prompt_number: int) -> dict[str, Any]:
        """The inputs that the `per_prompt` lists set for this prompt."""
        return {one: getattr(self, many)[prompt_number] for many, one in self.per_prompt.items() if getattr(self, many)}

    def check_per_prompt(self, manifest: Manifest) -> Conflicts:
        for many, one in self.per_prompt.items():
            if (entries := getattr(self, many)) and getattr(self, one):
                yield many, f"{one} is set too. Give one; --input {one}= clears it."
            elif entries and len(entries) != len(self.prompts):
                yield many, f"has {len(entries)} entries for {len(self.prompts)} prompts. Give one for each."


class MetricSpec(Component):
    """A table `[eval.metrics.NAME]`: figures computed on samples that are generated for held-out rows."""

    kind: ClassVar[str] = "metric"

    @abstractmethod
    def names(self, manifest: Manifest) -> tuple[str, ...]:
        """The figures that it reports. Each is logged as `eval/NAME`, and `checkpoint.best` can name it."""

    @abstractmethod
    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> SampleMetric: ...


class Group(Spec):
    """Parameters with a rate or decay of their own."""

    match: Annotated[list[str], Field(min_length=1)]
    """Patterns of parameter names; `*` stands for any text. Each must match, and groups must not overlap."""
    lr: NonNegative | None = None
    weight_decay: NonNegative | None = None


class OptimizerSpec(Component):
    kind: ClassVar[str] = "optimizer"
    default_type = "adamw"
    elementwise: ClassVar[bool] = False
    """Whether it can step any part of a tensor by itself, as sharding needs."""

    lr: NonNegative
    lr_batch: Annotated[Count | None, Formerly(None)] = None
    """The global batch that the rates are meant for. They are scaled in proportion to the run's."""
    weight_decay: NonNegative = 0.0
    final_weight_decay: Annotated[NonNegative | None, Formerly(None)] = None
    """The decay goes to this along a cosine, but in groups that have their own."""
    clip_norm: Positive | None = None
    """Clips this network's gradient norm."""
    groups: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")], Group] = Field(default_factory=dict)

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer: ...

    def scaled(self, global_batch: int) -> Self:
        if self.lr_batch is None:
            return self
        factor = global_batch / self.lr_batch
        groups = {name: g.model_copy(update={"lr": g.lr and g.lr * factor}) for name, g in self.groups.items()}
        return self.model_copy(update={"lr": self.lr * factor, "lr_batch": None, "groups": groups})

    def scheduled_decay(self, done: int, total: int) -> float | None:
        if (end := self.final_weight_decay) is None:
            return None
        return end + (self.weight_decay - end) * (1 + math.cos(math.pi * done / max(1, total - 1))) / 2


class ScheduleSpec(Component):
    kind: ClassVar[str] = "schedule"
    default_type = "constant"

    warmup_steps: Natural = 0
    warmup: Annotated[Literal["linear", "inclusive", "logarithmic"], Formerly("linear")] = "linear"
    """After n of W steps it has risen by n / W; if inclusive by n / (W - 1); if logarithmic by ln n / ln W."""
    initial_factor: Annotated[Share, Formerly(0.0)] = 0.0
    """Of the rate, in the warm-up's first step."""

    def factor(self, done: int, total: int) -> float:
        """What multiplies the rates in the step that follows `done` of `total` steps."""
        steps = self.warmup_steps
        if done >= steps:
            return self.decay((done - steps) / max(1, total - steps))
        return self.rise(done, steps)

    def rise(self, done: int, steps: int) -> float:
        """The factor within a warm-up of so many steps."""
        if self.warmup == "logarithmic":
            risen = math.log(max(done, 1)) / math.log(max(steps, 2))
        else:
            risen = done / (steps if self.warmup == "linear" else max(1, steps - 1))
        return self.initial_factor + (1 - self.initial_factor) * risen

    @abstractmethod
    def decay(self, progress: float) -> float:
        """The factor after the warm-up, as `progress` runs from 0 to 1."""


@dataclass(frozen=True)
class Footprint:
    """What one device keeps of a network under a strategy, as shares of the whole."""

    weights: float
    gradients: float
    """At the end of a step that has one micro-batch for each rank."""
    accumulated: float
    """The gradients from one micro-batch to the next."""
    optimizer: float
    masters: float = 0
    """A second copy of the trained weights, for the optimiser."""
    buffers: float = 0
    """Room of the gradients' size that is never given back."""
    reduces: int = 0
    """How many blocks' gradients are whole at a time, where the others are split."""
    gathers: Literal["network", "block", "layer"] | None = None
    """What is made whole at a time, where the weights are split."""
    gather_dtype: str = "fp32"
    """Of the blocks' linear layers and convolutions, while they are whole."""


class ParallelSpec(Component):
    kind: ClassVar[str] = "parallel"
    default_type = "ddp"
    needs_process_group: ClassVar[bool] = False
    """Even with one process."""

    nodes: Count = 1
    processes_per_node: Annotated[int, Field(ge=1, le=1024)] = 1
    sequence: Count = 1
    """How many processes share each micro-batch, by splitting its tokens."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Auto takes the GPUs if there are any."""
    threads: Literal["auto"] | Annotated[int, Field(ge=1, le=1024)] = "auto"
    """For each process. Auto is OMP_NUM_THREADS, else its share of the cores, up to 8. It affects rounding."""
    timeout_minutes: Positive = 30.0
    """Ranks that make no progress for so long count as hung, and are ended."""

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def data_size(self) -> int:
        """How many micro-batches are computed at once."""
        return self.world_size // self.sequence

    @abstractmethod
    def build(self, name: str, network: torch.nn.Module, world: World) -> Engine: ...

    @abstractmethod
    def footprint(self, name: str, *, trained: bool) -> Footprint: ...

    def for_compute_dtype(self, manifest: Manifest, compute: str) -> Manifest:
        """The manifest, with this table's settings that follow the compute dtype decided."""
        return manifest

    def check_sequence(self, manifest: Manifest) -> Conflicts:
        if self.world_size % self.sequence:
            yield "sequence", f"found {self.sequence}, which does not divide the {self.world_size} processes."
        if self.sequence > 1 and (reason := manifest.model.sequence_conflict(self.sequence)):
            yield "sequence", f"found {self.sequence}, but {reason}"


class LauncherSpec(Spec):
    """The table `[launch.NAME]` of the launcher that `launch.on` names."""

    usual_restarts: ClassVar[int] = 0

    @abstractmethod
    def build(self) -> Launcher: ...

    def conflicts(self, manifest: Manifest) -> Conflicts:
        """Settings that this launcher cannot honour. Unlike a `check_*` rule, this runs only when it is chosen."""
        yield from ()


class ExporterSpec(Component):
    kind: ClassVar[str] = "exporter"

    def require_fit(self, manifest: Manifest) -> None:
        """Raise UserError for a run that has no such form."""

    def takes_adapters(self, manifest: Manifest) -> bool:
        """Whether `write` gets a LoRA's tensors alone. Otherwise it gets all weights, with the adapters merged in."""
        return False

    @abstractmethod
    def write(self, weights: Source, manifest: Manifest, assets: Assets, out: Location) -> None:
        """The main network's tensors, by their names in it."""
