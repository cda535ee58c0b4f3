"""The whole manifest, and those of its tables that have no `type`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field

from runner.errors import suggest
from runner.plugin.config import registry
from runner.plugin.config.data import DataSource
from runner.plugin.config.launch import Launch, Resources
from runner.plugin.config.lora import HelperAdapter, Lora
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
)
from runner.plugin.objective import MAIN

if TYPE_CHECKING:
    # Rules and workers always see a resolved number. Other code checks `Train.micro_batch_is_auto` first.
    MicroBatchSize = int
else:
    MicroBatchSize = PositiveInt | Literal["auto"]


class Init(Spec):
    """`[init]`: the weights that a run starts from."""

    source: NameOrUri = Field(alias="from")
    """A manifest (an earlier stage), a run, or a file of weights."""
    step: Annotated[PositiveInt | None, LegacyDefault(None)] = None
    """Which checkpoint of that run or stage to use. By default the newest."""
    weights: Literal["both", "ema", "live"] = "both"
    """With "both", the weights and the EMA each start from their counterpart. Otherwise both start from this one."""
    allow_missing: list[str] = Field(default_factory=list)
    """Patterns of tensors that the source may lack. An auxiliary network that it lacks entirely starts from scratch."""
    allow_unused: list[str] = Field(default_factory=list)
    """Patterns of the source's tensors that this model may leave unused."""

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
        """Yield an error for a step that the earlier stage will not keep, before that stage has trained in vain."""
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
    """`[train]`: the length of training, the batch sizes, and how a step is computed."""

    steps: PositiveInt | None = None
    """Optimizer steps. Give this or `epochs`; either can be raised on resume."""
    epochs: PositiveFloat | None = None
    global_batch: Annotated[int, Field(ge=1, le=2**20)]
    """Samples in one optimizer step, over all ranks."""
    micro_batch: Operational[MicroBatchSize]
    """Samples in one forward pass. It must divide the global batch. "auto" is the largest that fits the device."""
    only: Structural[list[str]] = Field(default_factory=list)
    """Patterns of the main network's parameters to train. If empty, all train, or with `[lora]` only the adapters."""
    compile: Operational[bool] = False
    """Runs `torch.compile` on each block. It needs a C++ compiler."""
    activation_checkpointing: Operational[bool | Proportion] = False
    """True for every block, or the fraction of the blocks: 0.25 is every fourth."""
    offload_blocks: Annotated[Operational[Proportion], LegacyDefault(0.0)] = 0.0
    """The fraction of the blocks whose frozen weights stay in host memory, and are copied to the GPU for each use."""
    offload_activations: Annotated[Operational[bool], LegacyDefault(False)] = False
    """Also keeps the inputs that activation checkpointing saves for the offloaded blocks in host memory."""
    deterministic: Operational[bool] = False
    """Uses deterministic kernels, which a GPU needs for an exact resume."""
    attention: Annotated[Operational[Literal["auto", "flash", "cudnn"]], LegacyDefault("flash")] = "auto"
    """The preferred attention backend on a GPU. "auto" is the recipe's default on Hopper and later, else flash."""
    max_nonfinite: Operational[PositiveInt] = 5
    """The run fails after this many consecutive non-finite steps."""
    spike_loss: Annotated[PositiveFloat | None, LegacyDefault(None)] = None
    """A step whose `loss` reaches this value is logged, but its update is skipped. The schedule still advances."""
    max_spikes: Annotated[Operational[PositiveInt], LegacyDefault(100)] = 100
    """The run fails after this many consecutive skipped spikes."""

    @property
    def micro_batch_is_auto(self) -> bool:
        return isinstance(self.micro_batch, str)

    @property
    def micro_batches(self) -> int:
        """How many micro-batches a step has, over all ranks."""
        return self.global_batch // self.micro_batch

    @property
    def divisors(self) -> list[int]:
        """The micro-batch sizes that divide the global batch."""
        return [size for size in range(1, self.global_batch + 1) if self.global_batch % size == 0]

    def check_attention(self, manifest: Manifest) -> ConfigErrors:
        if self.attention != "cudnn":
            return
        if self.deterministic:
            yield "attention", 'found "cudnn", whose backward pass train.deterministic rules out. Use "auto".'
        elif manifest.precision.compute == "fp32":
            yield "attention", 'found "cudnn", which needs precision.compute = "bf16" or "fp16". Use "auto".'

    def check_offload_blocks(self, manifest: Manifest) -> ConfigErrors:
        if not self.offload_blocks:
            return
        if not (manifest.lora or self.only or manifest.objective.frozen_networks()):
            yield "offload_blocks", "would do nothing, since all weights train. Add [lora] or train.only."
        elif reason := manifest.parallel.block_offloading_conflict():
            yield "offload_blocks", f"found {self.offload_blocks}, but {reason}"

    def check_offload_activations(self, manifest: Manifest) -> ConfigErrors:
        if self.offload_activations and not self.offload_blocks:
            yield "offload_activations", "applies to the offloaded blocks, so it needs train.offload_blocks above 0."
        elif self.offload_activations and self.activation_checkpointing != 1:
            yield "offload_activations", "needs train.activation_checkpointing = true."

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
    """`[networks.NAME]`: the optimizer and schedule of an auxiliary network."""

    optimizer: OptimizerSpec
    schedule: ScheduleSpec = Field(default_factory=ScheduleSpec.of)


class Ema(Spec):
    """`[ema]`: an exponential moving average of the main network's weights."""

    decay: BelowOne = 0.9999
    warmup: bool = True
    """Caps the decay at (1 + n) / (10 + n) after n steps, so that short runs forget their initial weights."""
    every: Annotated[PositiveInt, LegacyDefault(1)] = 1
    """Steps between updates. `decay` is still given per step."""


class Precision(Spec):
    """`[precision]`: the number formats for computing and for frozen weights."""

    compute: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The autocast dtype. "auto" is fp32 on a CPU, else bf16 if the GPU supports it, else fp16."""
    tf32: Annotated[bool | Literal["auto"], LegacyDefault("auto")] = "auto"
    """Whether float32 matmuls and convolutions use TF32 on a GPU. "auto" does, unless `compute` is fp32."""
    fp8: bool | Literal["auto"] = False
    """torchao's tensorwise FP8 for the layers that the recipe picks; emulated on a CPU. "auto": if the GPU has it."""
    frozen: Literal["fp32", "bf16", "fp8", "int8", "nf4"] = "fp32"
    """The storage format, or quantization, of the frozen linear layers in repeated blocks."""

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
    """`[checkpoint]`: when checkpoints are saved, and which are kept."""

    every: PositiveInt = 1000
    """Steps between checkpoints. One is always saved at the end and on a stop."""
    every_minutes: PositiveFloat | None = None
    keep: PositiveInt | Literal["all"] = 3
    """How many of the newest checkpoints are kept."""
    keep_every: Annotated[PositiveInt | None, LegacyDefault(None)] = None
    """Milestones: each step that is a multiple of this is saved, and never pruned."""
    keep_before_divergence: Annotated[bool, LegacyDefault(True)] = True
    """Whether the last checkpoint from before the loss diverged is kept too."""
    best: Annotated[Annotated[str, Field(min_length=1)] | None, LegacyDefault(None)] = None
    """"loss", or the name of a term or metric. The step with the best evaluation is saved, and never pruned."""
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
    """`[log]`: metrics, trackers and the profiler."""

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
                yield "trackers", f'"{name}" is not a known tracker. {suggest(name, known)}'


class Eval(Spec):
    """`[eval]`: evaluation on the held-out rows."""

    every: PositiveInt | None = None
    """Steps between evaluations. One always runs at the end."""
    weights: WeightsChoice = "auto"
    """"auto" uses the EMA if the run has one."""
    metrics: Annotated[dict[str, MetricSpec], LegacyDefault({})] = Field(default_factory=dict)
    """Metrics on samples, which are generated for held-out rows with the settings of `[sample]`."""
    samples: Annotated[Annotated[int, Field(ge=1, le=2**20)], LegacyDefault(32)] = 32
    """The most held-out rows that such samples are generated for. They are the same rows each time."""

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
    """A validated manifest, with every default filled in. docs/reference.md lists its keys."""

    name: Operational[Annotated[str, Field(min_length=1, max_length=200)]]
    """The start of the run's id. By default the file's name."""
    seed: NonNegativeInt = 0
    """Determines the initial weights, the sample order and the noise."""
    init: Structural[Init | None] = None
    model: Structural[ModelSpec]
    objective: ObjectiveSpec
    data: DataSource
    train: Train
    optimizer: OptimizerSpec
    schedule: ScheduleSpec = Field(default_factory=ScheduleSpec.of)
    networks: dict[str, Network] = Field(default_factory=dict)
    """One table for each auxiliary network that the objective trains."""
    ema: Ema | None = None
    """A float32 EMA of the main network. Adding or removing this table is a structural change."""
    lora: Structural[Lora | None] = None
    helper_adapter: Annotated[Structural[HelperAdapter | None], LegacyDefault(None)] = None
    precision: Precision = Field(default_factory=Precision)
    parallel: Operational[ParallelSpec] = Field(default_factory=ParallelSpec.of)
    checkpoint: Operational[Checkpoint] = Field(default_factory=Checkpoint)
    log: Operational[Log] = Field(default_factory=Log)
    eval: Operational[Eval | None] = None
    """Computes the losses on the held-out rows, with the same noise each time, and metrics on generated samples."""
    sample: Operational[SamplerSpec | None] = None
    """Writes samples to the run's samples/ folder. The default type is the model's own sampler."""
    resources: Operational[Resources] = Field(default_factory=Resources)
    launch: Operational[Launch] = Field(default_factory=Launch)

    def trained_networks(self) -> dict[str, Network]:
        """Return every trained network's optimizer and schedule, the main one first, scaled to the global batch."""
        auxiliary = {name: self.networks[name] for name in self.objective.auxiliary_networks()}
        stated = {MAIN: Network(optimizer=self.optimizer, schedule=self.schedule), **auxiliary}
        return {
            name: Network(optimizer=network.optimizer.scaled(self.train.global_batch), schedule=network.schedule)
            for name, network in stated.items()
        }

    def with_values(self, table: str, **values: Any) -> Self:
        """Return a copy with these keys of one top-level table replaced, without validating them."""
        return self.model_copy(update={table: getattr(self, table).model_copy(update=values)})

    def uses_ema(self, weights: WeightsChoice) -> bool:
        """Whether this choice of weights means the EMA in this run."""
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
