"""`[lora]`, the adapters that train in place of the main network's weights, and `[helper_adapter]`, which is frozen."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from runner.plugin.config.spec import (
    WEIGHT_FILES,
    BelowOne,
    ConfigErrors,
    LegacyDefault,
    NameOrUri,
    PositiveFloat,
    PositiveInt,
    Spec,
    Trajectory,
)

if TYPE_CHECKING:
    from runner.plugin.config.manifest import Manifest

ADAPTER_FILE_KEYS = ("method", "rank", "factor", "targets", "convolutions", "share_fused")
"""The keys of `[lora]` that an adapter file in `init.from` decides, unless the manifest states them."""


class Lora(Spec):
    """`[lora]`: adds (alpha / rank) · B · A, or a variant, to layers of the main network, and freezes the rest."""

    method: Annotated[Literal["lora", "dora", "lokr"], LegacyDefault("lora")] = "lora"
    """"dora" also trains the norm of each output channel. "lokr" adds a Kronecker product in place of B · A."""
    rank: Annotated[int, Field(ge=1, le=4096)] = 16
    alpha: PositiveFloat | None = None
    """By default equal to the rank."""
    factor: Annotated[PositiveInt | None, LegacyDefault(None)] = None
    """LoKr's first matrix has at most this many rows and columns. By default about the root of the layer's."""
    dropout: Trajectory[BelowOne] = 0.0
    targets: list[str] = Field(default_factory=list)
    """Patterns of layer names. If empty, the recipe's default layers, or else all linear layers in the blocks."""
    convolutions: Annotated[bool, LegacyDefault(False)] = False
    """Whether `targets` also matches convolutions. Without `targets`, those in the blocks are adapted."""
    share_fused: Annotated[bool, LegacyDefault(True)] = True
    """Whether layers that the model's original fuses, such as Hunyuan's q, k and v, share one A. LoKr has no A."""
    init: Annotated[Literal["uniform", "gaussian"], LegacyDefault("uniform")] = "uniform"
    """How A is initialized: like a linear layer, or from a normal distribution with std 1 / rank."""

    @property
    def scale(self) -> float:
        """The factor alpha / rank."""
        return (self.alpha or self.rank) / self.rank

    def check_method(self, manifest: Manifest) -> ConfigErrors:
        if self.method != "lokr":
            if self.factor is not None:
                yield "factor", 'would do nothing without method = "lokr".'
            return
        if self.dropout:
            yield "dropout", "would do nothing, since peft's LoKr has no dropout on its input. Remove it."
        if self.init != "uniform":
            yield "init", "initializes A, which LoKr does not have. Remove it."


class HelperAdapter(Spec):
    """`[helper_adapter]`: a frozen LoRA that is active in the losses, but not in samples or exports."""

    source: NameOrUri = Field(alias="from")
    """A LoRA file's path or URI, or a hub repository. The run stores a copy of the weights."""
    file: Annotated[str, Field(min_length=1)] | None = None
    """The file's name in the hub repository."""
    revision: str | None = None
    """A branch, tag or commit of the hub repository."""

    @property
    def is_on_hub(self) -> bool:
        return not (self.source.startswith("/") or "://" in self.source)

    def check_source(self, manifest: Manifest) -> ConfigErrors:
        if self.is_on_hub:
            if self.file is None:
                yield "file", f'is missing. "{self.source}" is taken as a hub repository, so name a file in it.'
            return
        if not self.source.endswith(WEIGHT_FILES):
            yield "from", f"must be a hub repository, or a file that ends in one of {', '.join(WEIGHT_FILES)}."
        for key in ("file", "revision"):
            if getattr(self, key) is not None:
                yield key, "is for a hub repository, but helper_adapter.from is a file. Remove it."
