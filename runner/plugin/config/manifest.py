"""The manifest's tables that are no components, and the manifest itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field

from runner.errors import suggest
from runner.plugin.config import registry
from runner.plugin.config.data import DataSource
from runner.plugin.config.launch import Launch, Resources
from runner.plugin.config.model import ModelSpec
from runner.plugin.config.objective import ObjectiveSpec
from runner.plugin.config.optimizer import OptimizerSpec, ScheduleSpec
from runner.plugin.config.parallel import ParallelSpec
from runner.plugin.config.sampler import MetricSpec, SamplerSpec, WeightsChoice
from runner.plugin.config.spec import (
    WEIGHT_FILES,
    BelowOne,
    ConfigErrors,
    LegacyDefault,
    NameOrUri,
    NonNegativeInt,
    Operational,
    PositiveFloat,
    PositiveInt,
    Proportion,
    Spec,
    Structural,
    Trajectory,
)
from runner.plugin.objective import MAIN

if TYPE_CHECKING:
    # Rules and workers only ever see a number. Other code asks `Train.micro_batch_is_auto` first.
    MicroBatchSize = int
else:
    MicroBatchSize = PositiveInt | Literal["auto"]


class Init(Spec):
    source: NameOrUri = Field(alias="from")
    """A manifest (an earlier stage), a run, or a file of weights."""
    step: Annotated[PositiveInt | None, LegacyDefault(None)] = None
    """The checkpoint of that run or stage. By default the newest."""
    weights: Literal["both", "ema", "live"] = "both"
    """With "both", weights come from the weights and the EMA from the EMA. Else both come from that one."""
    allow_missing: list[str] = Field(default_factory=list)
    """Patterns of the tensors that the source may lack. A further network that it lacks wholly starts fresh."""
    allow_unused: list[str] = Field(default_factory=list)
    """Patterns of the source's tensors that this model may lack."""

    @property
    def is_stage(self) -> bool:
        return self.source.endswith(".toml")

    @property
    def is_file(self) -> bool:
        return self.source.endswith(WEIGHT_FILES)

    def check_step(self, manifest: Manifest) -> ConfigErrors:
        if self.step and self.is_file:
            yield "step", "chooses among a run's checkpoints, but init.from is a file. Remove it."

    def conflicts_with_stage(self, stage: Manifest) -> ConfigErrors:
        """A step that the earlier stage will not keep would be missed only once that has trained."""
        step, last, saving = self.step, stage.train.steps, stage.checkpoint
        if step is None or last is None or step == last:
            return
        later_saves = -(-(last - step) // saving.every)
        is_recent = step % saving.every == 0 and (saving.keep == "all" or later_saves < saving.keep)
        if step > last:
            yield "step", f"found {step}, but the stage {stage.name} ends at step {last}."
        elif not (is_recent or saving.is_milestone(step)):
            yield "step", f"found {step}, which {stage.name} does not keep. Set checkpoint.keep_every = {step} there."


class Train(Spec):
    steps: PositiveInt | None = None
    """Give this or `epochs`. Raising either on resume is operational."""
    epochs: PositiveFloat | None = None
    global_batch: Annotated[int, Field(ge=1, le=2**20)]
    """Samples in a step."""
    micro_batch: Operational[MicroBatchSize]
    """Samples in one forward pass. It divides the global batch. Auto is the largest that fits the device."""
    only: Structural[list[str]] = Field(default_factory=list)
    """Patterns of the main network's parameters that train. Without any, all do, or none beside a LoRA."""
    compile: Operational[bool] = False
    """`torch.compile`, block by block. It needs a C++ compiler."""
    activation_checkpointing: Operational[bool | Proportion] = False
    """True for every block, or the share of the blocks: 0.25 is every fourth."""
    deterministic: Operational[bool] = False
    """Deterministic kernels, which a GPU needs for an exact resume."""
    attention: Annotated[Operational[Literal["auto", "flash", "cudnn"]], LegacyDefault("flash")] = "auto"
    """The preferred attention backend on a GPU. Auto is the recipe's default on Hopper and later, else flash."""
    max_nonfinite: Operational[PositiveInt] = 5
    """This many non-finite steps in a row fail the run."""
    spike_loss: Annotated[PositiveFloat | None, LegacyDefault(None)] = None
    """A step whose `loss` is this or more is skipped whole, and logged as it was. The schedule advances."""
    max_spikes: Annotated[Operational[PositiveInt], LegacyDefault(100)] = 100
    """This many such steps in a row fail the run."""

    @property
    def micro_batch_is_auto(self) -> bool:
        return isinstance(self.micro_batch, str)

    @property
    def micro_batches(self) -> int:
        return self.global_batch // self.micro_batch

    @property
    def divisors(self) -> list[int]:
        """The micro-batches that divide the global batch."""
        return [size for size in range(1, self.global_batch + 1) if self.global_batch % size == 0]

    def check_attention(self, manifest: Manifest) -> ConfigErrors:
        if self.attention != "cudnn":
            return
        if self.deterministic:
            yield "attention", 'found "cudnn", whose backward pass train.deterministic rules out. Use "auto".'
        elif manifest.precision.compute == "fp32":
            yield "attention", 'found "cudnn", which needs precision.compute = "bf16" or "fp16". Use "auto".'

    def check_length(self, manifest: Manifest) -> ConfigErrors:
        if self.steps is None and self.epochs is None:
            yield "steps", "is missing. Give train.steps or train.epochs."
        if self.steps is not None and self.epochs is not None:
            yield "epochs", f'train.steps is set too ({self.steps}). Keep one, as with unset = ["train.steps"].'

    def check_batches(self, manifest: Manifest) -> ConfigErrors:
        if self.global_batch % self.micro_batch:
            nearest = sorted(sorted(self.divisors, key=lambda n: abs(n - self.micro_batch))[:4])
            message = f"found {self.micro_batch}, which does not divide train.global_batch = {self.global_batch}."
            yield "micro_batch", f"{message} These would: {', '.join(map(str, nearest))}."


class Network(Spec):
    optimizer: OptimizerSpec
    schedule: ScheduleSpec = Field(default_factory=ScheduleSpec.of)


class Ema(Spec):
    decay: BelowOne = 0.9999
    warmup: bool = True
    """Cap the decay at (1 + n) / (10 + n) after n steps, so that short runs forget their first weights."""
    every: Annotated[PositiveInt, LegacyDefault(1)] = 1
    """Steps between updates. `decay` stays that of one step."""


class Lora(Spec):
    """Adds (alpha / rank) · B · A to linear layers of the main network, and freezes the rest."""

    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    alpha: PositiveFloat | None = None
    """The rank unless given."""
    dropout: Trajectory[BelowOne] = 0.0
    targets: list[str] = Field(default_factory=list)
    """Patterns of layer names. Without any, those that the recipe names, or all in the repeated blocks."""
    init: Annotated[Literal["uniform", "gaussian"], LegacyDefault("uniform")] = "uniform"
    """How A starts: as a linear layer does, or with the deviation 1 / rank."""

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class Precision(Spec):
    compute: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Auto is fp32 on a CPU, else bf16 if the GPU has it, else fp16."""
    tf32: Annotated[bool | Literal["auto"], LegacyDefault("auto")] = "auto"
    """Whether a GPU's float32 products and convolutions round their inputs to TF32. Auto: unless compute is fp32."""
    fp8: bool | Literal["auto"] = False
    """torchao's tensorwise FP8 for the layers that the recipe picks; emulated on a CPU. Auto: if the GPU has it."""
    frozen: Literal["fp32", "bf16", "fp8", "int8", "nf4"] = "fp32"
    """How the frozen linear layers in repeated blocks keep their weights."""

    @property
    def uses_tf32(self) -> bool:
        return self.compute != "fp32" if self.tf32 == "auto" else self.tf32

    def check_frozen(self, manifest: Manifest) -> ConfigErrors:
        if self.frozen == "fp32":
            return
        if not (manifest.lora or manifest.train.only or manifest.objective.frozen_networks()):
            yield "frozen", "would do nothing, since all weights train. Add [lora] or train.only."
        elif self.fp8 and (manifest.lora or manifest.train.only):
            yield "frozen", 'would replace the layers that precision.fp8 computes in FP8. Use "fp32", or turn fp8 off.'


class Checkpoint(Spec):
    every: PositiveInt = 1000
    """In steps. There is always one at the end and on a stop."""
    every_minutes: PositiveFloat | None = None
    keep: PositiveInt | Literal["all"] = 3
    """How many of the newest are kept."""
    keep_every: Annotated[PositiveInt | None, LegacyDefault(None)] = None
    """Milestones: each step that is a multiple of this is saved, and never pruned."""
    keep_before_divergence: Annotated[bool, LegacyDefault(True)] = True
    """Whether the last checkpoint from before the loss blew up is kept too."""
    best: Annotated[Annotated[str, Field(min_length=1)] | None, LegacyDefault(None)] = None
    """The loss, or the name of a term or metric. The step that evaluates best by it is saved, and never pruned."""
    best_is: Annotated[Literal["lowest", "highest"], LegacyDefault("lowest")] = "lowest"

    def is_milestone(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0

    def check_best(self, manifest: Manifest) -> ConfigErrors:
        if self.best and manifest.eval is None:
            yield "best", "needs an [eval] table."
        elif self.best and "/" in self.best:
            yield "best", f'found "{self.best}". Write "{self.best.rpartition("/")[2]}".'
        elif not self.best and self.best_is != "lowest":
            yield "best_is", "would do nothing without best."


class Log(Spec):
    every: PositiveInt = 10
    trackers: Annotated[list[str], LegacyDefault([])] = Field(default_factory=lambda: ["tensorboard"])
    """Any of "tensorboard", "wandb" and "mlflow"."""
    project: Annotated[Annotated[str, Field(min_length=1)], LegacyDefault("runner")] = "runner"
    """The project of Weights & Biases, or the experiment of MLflow."""
    profile: Annotated[list[PositiveInt], LegacyDefault([])] = Field(default_factory=list)
    """[first, last]: the steps that rank 0 runs under torch's profiler."""

    def check_profile(self, manifest: Manifest) -> ConfigErrors:
        if (steps := self.profile) and not (len(steps) == 2 and steps[0] <= steps[1] < steps[0] + 100):
            yield "profile", f"found {steps}; expected the first and the last of up to 100 steps, such as [20, 22]."
        elif steps and steps[0] > (manifest.train.steps or steps[0]):
            yield "profile", f"found {steps}, but the run has {manifest.train.steps} steps."

    def check_trackers(self, manifest: Manifest) -> ConfigErrors:
        for name in self.trackers:
            if name not in (known := registry.registered("tracker")):
                yield "trackers", f'"{name}" is no known tracker. {suggest(name, known)}'


class Eval(Spec):
    every: PositiveInt | None = None
    """Steps between evaluations. There is always one at the end."""
    weights: WeightsChoice = "auto"
    """Auto is the EMA where there is one."""
    metrics: Annotated[dict[str, MetricSpec], LegacyDefault({})] = Field(default_factory=dict)
    """Metrics on samples, which are generated for held-out rows with the settings of `[sample]`."""
    samples: Annotated[Annotated[int, Field(ge=1, le=2**20)], LegacyDefault(32)] = 32
    """At most this many held-out rows get such a sample. They are the same rows each time."""

    def check_metrics(self, manifest: Manifest) -> ConfigErrors:
        if self.metrics and not (manifest.sample or manifest.model.default_sampler):
            yield "metrics", f'need samples, but the model "{manifest.model.type}" has no sampler.'
        taken = {"loss": "the objective"}
        for table, metric in self.metrics.items():
            for name in metric.names(manifest):
                if (owner := taken.setdefault(name, own := f"eval.metrics.{table}")) != own:
                    yield f"metrics.{table}", f'reports "{name}", and so does {owner}. Keep one.'

    def check_data(self, manifest: Manifest) -> ConfigErrors:
        if not manifest.data.has_held_out:
            yield "/data.held_out", 'is 0, so [eval] has no data. Give a share such as 0.05, or unset = ["eval"].'


class Manifest(Spec):
    name: Operational[Annotated[str, Field(min_length=1, max_length=200)]]
    """Begins the run's id. By default the file's name."""
    seed: NonNegativeInt = 0
    """Decides the first weights, the order and the noise."""
    init: Structural[Init | None] = None
    model: Structural[ModelSpec]
    objective: ObjectiveSpec
    data: DataSource
    train: Train
    optimizer: OptimizerSpec
    schedule: ScheduleSpec = Field(default_factory=ScheduleSpec.of)
    networks: dict[str, Network] = Field(default_factory=dict)
    """For each further network that the objective trains."""
    ema: Ema | None = None
    """A float32 average of the main network. Adding or removing this table is structural."""
    lora: Structural[Lora | None] = None
    precision: Precision = Field(default_factory=Precision)
    parallel: Operational[ParallelSpec] = Field(default_factory=ParallelSpec.of)
    checkpoint: Operational[Checkpoint] = Field(default_factory=Checkpoint)
    log: Operational[Log] = Field(default_factory=Log)
    eval: Operational[Eval | None] = None
    """The losses on the held-out rows, with the same noise each time, and metrics on generated samples."""
    sample: Operational[SamplerSpec | None] = None
    """Samples go to the run's samples/ folder. The default type is the model's."""
    resources: Operational[Resources] = Field(default_factory=Resources)
    launch: Operational[Launch] = Field(default_factory=Launch)

    def trained_networks(self) -> dict[str, Network]:
        """The optimiser and schedule of every network, the main one first, with the rates for this batch."""
        further = {name: self.networks[name] for name in self.objective.auxiliary_networks()}
        stated = {MAIN: Network(optimizer=self.optimizer, schedule=self.schedule), **further}
        return {
            name: Network(optimizer=network.optimizer.scaled(self.train.global_batch), schedule=network.schedule)
            for name, network in stated.items()
        }

    def with_values(self, table: str, **values: Any) -> Self:
        """A copy with these keys of one top-level table replaced. Nothing is validated."""
        return self.model_copy(update={table: getattr(self, table).model_copy(update=values)})

    def uses_ema(self, weights: WeightsChoice) -> bool:
        return weights == "ema" or (weights == "auto" and self.ema is not None)

    def check_networks(self, manifest: Manifest) -> ConfigErrors:
        needed = self.objective.auxiliary_networks()
        for name in needed:
            if name not in self.networks:
                yield f"networks.{name}.optimizer", f"is missing. The objective trains a {name}, so give its lr."
        for name in self.networks:
            if name not in needed:
                way_out = suggest(name, needed) if needed else f'Remove it, as with unset = ["networks.{name}"].'
                yield f"networks.{name}", f"the objective trains no such network. {way_out}"

    def check_ema_exists(self, manifest: Manifest) -> ConfigErrors:
        for key, table in (("eval", self.eval), ("sample", self.sample)):
            if table and table.weights == "ema" and self.ema is None:
                yield f"{key}.weights", 'found "ema", but there is no [ema] table. Add one, or use "live".'
