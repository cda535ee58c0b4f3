"""The frozen parts: `[model.vae]` and `[model.text]`."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from runner.plugin import Component, ConfigErrors, NameOrUri, PositiveFloat, PositiveInt, Spec

if TYPE_CHECKING:
    import torch

    from runner.diffusion.encoders.text import PromptEncoder
    from runner.diffusion.encoders.vae import Codec
    from runner.plugin import Manifest, PinnedRevisions


Factor = Annotated[int, Field(ge=1, le=64)]
Subfolder = Annotated[str, Field(pattern=r"^([\w-][\w.-]*(/[\w-][\w.-]*)*)?$")]


class PretrainedSpec(Spec):
    pretrained: NameOrUri
    """A hub name or a local folder, with a subfolder for each part."""
    revision: str | None = None
    """By default the newest at the run's first start. Either way the run keeps to that commit."""
    dtype: Literal["fp32", "fp16", "bf16"] = "fp32"


class VaeSpec(Component):
    kind: ClassVar[str] = "vae"

    @property
    @abstractmethod
    def geometry(self) -> tuple[int, int, int]:
        """The latent channels; the pixels to a latent cell's side; the frames to a latent frame after the first."""

    @abstractmethod
    def build(self, revisions: PinnedRevisions, device: torch.device) -> Codec: ...


class Pixels(VaeSpec):
    """No weights: a latent cell holds the means of `detail` by `detail` squares of its pixels."""

    space: Factor = 4
    detail: Factor = 1
    time: Factor = 1
    scale: PositiveFloat = 1.0

    @property
    def geometry(self) -> tuple[int, int, int]:
        return 3 * self.detail**2, self.space, self.time

    def build(self, revisions: PinnedRevisions, device: torch.device) -> Codec:
        from runner.diffusion.encoders.vae import PixelCodec

        return PixelCodec(self)

    def check_detail(self, manifest: Manifest) -> ConfigErrors:
        if self.space % self.detail:
            yield "detail", f"found {self.detail}, which does not divide space = {self.space}."


class PretrainedVae(VaeSpec, PretrainedSpec):
    time: ClassVar[int]

    subfolder: str = "vae"
    channels: PositiveInt = 16

    @property
    def geometry(self) -> tuple[int, int, int]:
        return self.channels, 8, self.time


class ImageVae(PretrainedVae):
    """Any AutoencoderKL that shrinks eightfold. It codes each frame by itself."""

    time = 1

    def build(self, revisions: PinnedRevisions, device: torch.device) -> Codec:
        from runner.diffusion.encoders.vae import ImageCodec

        return ImageCodec(self, revisions, device)


class PromptEncoderSpec(Component):
    kind: ClassVar[str] = "prompt_encoder"
    needs_picture: ClassVar[bool] = False

    width: PositiveInt = 4096
    pooled_width: PositiveInt = 768
    max_tokens: Annotated[int, Field(ge=8, le=4096)] = 128

    @abstractmethod
    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder: ...


class Words(PromptEncoderSpec):
    """No weights: each word is a fixed random vector."""

    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.diffusion.encoders.text import WordVectors

        return WordVectors(self)


class T5Clip(PromptEncoderSpec, PretrainedSpec):
    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.diffusion.encoders.text import T5AndClips

        return T5AndClips(self, revisions, device, t5="_2", clips=("",))


class T5TwoClips(PromptEncoderSpec, PretrainedSpec):
    pooled_width: PositiveInt = 2048

    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.diffusion.encoders.text import T5AndClips

        return T5AndClips(self, revisions, device, t5="_3", clips=("", "_2"))


class OneEncoder(PromptEncoderSpec, PretrainedSpec):
    """Its pooled vector is as wide as its tokens."""

    subfolder: Subfolder
    tokenizer_subfolder: Subfolder

    @model_validator(mode="before")
    @classmethod
    def _pooled_as_wide(cls, table: Any) -> Any:
        return {"pooled_width": table["width"], **table} if isinstance(table, dict) and "width" in table else table


class CLIPText(OneEncoder):
    """As "clip_padded" it also gives the states of the padding, which Stable Diffusion attends to."""

    width: PositiveInt = 768
    max_tokens: Annotated[int, Field(ge=8, le=4096)] = 77
    subfolder: Subfolder = "text_encoder"
    tokenizer_subfolder: Subfolder = "tokenizer"

    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.diffusion.encoders.text import OneModel

        return OneModel(self, revisions, device, "CLIPTextModel")


class T5(OneEncoder):
    width: PositiveInt = 2048
    pooled_width: PositiveInt = 2048
    max_tokens: Annotated[int, Field(ge=8, le=4096)] = 120
    subfolder: Subfolder = ""
    tokenizer_subfolder: Subfolder = ""

    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.diffusion.encoders.text import OneModel

        return OneModel(self, revisions, device, "T5EncoderModel")
