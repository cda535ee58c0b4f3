"""The frozen parts: `[model.vae]` and `[model.text]`."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from runner.manifest.spec import Component, Conflicts, Count, Formerly, NameOrUri, Positive, Spec

if TYPE_CHECKING:
    import torch

    from runner.data.pretrained import Pins
    from runner.manifest.schema import Manifest
    from runner.vision.codecs import Codec
    from runner.vision.prompts import PromptEncoder

Factor = Annotated[int, Field(ge=1, le=64)]
Subfolder = Annotated[str, Field(pattern=r"^([\w-][\w.-]*(/[\w-][\w.-]*)*)?$")]


class Published(Spec):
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
    def build(self, pins: Pins, device: torch.device) -> Codec: ...


class Pixels(VaeSpec):
    """No weights: a latent cell holds the means of `detail` by `detail` squares of its pixels."""

    space: Factor = 4
    detail: Factor = 1
    time: Factor = 1
    scale: Positive = 1.0

    @property
    def geometry(self) -> tuple[int, int, int]:
        return 3 * self.detail**2, self.space, self.time

    def build(self, pins: Pins, device: torch.device) -> Codec:
        from runner.vision.codecs import PixelCodec

        return PixelCodec(self)

    def check_detail(self, manifest: Manifest) -> Conflicts:
        if self.space % self.detail:
            yield "detail", f"found {self.detail}, which does not divide space = {self.space}."


class LearntVae(VaeSpec, Published):
    time: ClassVar[int]

    subfolder: str = "vae"
    channels: Count = 16

    @property
    def geometry(self) -> tuple[int, int, int]:
        return self.channels, 8, self.time


class HunyuanVae(LearntVae):
    time = 4

    tiled: bool = True
    """Spatial tiles, and for decoding also temporal ones of 64 frames, as in the original."""
    chunked: Annotated[bool, Formerly(True)] = False
    """Encode and decode 17 frames at a time, as diffusers does. It saves memory, but gives other latents."""

    def build(self, pins: Pins, device: torch.device) -> Codec:
        from runner.vision.codecs import HunyuanCodec

        return HunyuanCodec(self, pins, device)


class ImageVae(LearntVae):
    """Any AutoencoderKL that shrinks eightfold. It codes each frame by itself."""

    time = 1

    def build(self, pins: Pins, device: torch.device) -> Codec:
        from runner.vision.codecs import ImageCodec

        return ImageCodec(self, pins, device)


class PyramidVae(LearntVae):
    time = 8

    subfolder: str = "causal_video_vae"
    encode_window: Annotated[int, Field(ge=8, multiple_of=8)] = 16
    """Pixel frames at a time. This and the next change only the memory that is needed."""
    decode_window: Count = 1
    """Latent frames at a time."""
    encode_tile: Annotated[int, Field(ge=32, multiple_of=32)] | None = None
    """The side of a tile in pixels. Tiles change the result."""
    decode_tile: Annotated[int, Field(ge=32, multiple_of=32)] | None = None

    def build(self, pins: Pins, device: torch.device) -> Codec:
        from runner.vision.codecs import PyramidCodec

        return PyramidCodec(self, pins, device)


class PromptEncoderSpec(Component):
    kind: ClassVar[str] = "prompt_encoder"
    needs_picture: ClassVar[bool] = False

    width: Count = 4096
    pooled_width: Count = 768
    max_tokens: Annotated[int, Field(ge=8, le=4096)] = 128

    @abstractmethod
    def build(self, pins: Pins, device: torch.device) -> PromptEncoder: ...


class Words(PromptEncoderSpec):
    """No weights: each word is a fixed random vector."""

    def build(self, pins: Pins, device: torch.device) -> PromptEncoder:
        from runner.vision.prompts import WordVectors

        return WordVectors(self)


class LlavaClip(PromptEncoderSpec, Published):
    needs_picture = True

    max_tokens: Annotated[int, Field(ge=8, le=4096)] = 256

    def build(self, pins: Pins, device: torch.device) -> PromptEncoder:
        from runner.vision.prompts import LlavaAndClip

        return LlavaAndClip(self, pins, device)


class T5Clip(PromptEncoderSpec, Published):
    def build(self, pins: Pins, device: torch.device) -> PromptEncoder:
        from runner.vision.prompts import T5AndClips

        return T5AndClips(self, pins, device, t5="_2", clips=("",))


class T5TwoClips(PromptEncoderSpec, Published):
    pooled_width: Count = 2048

    def build(self, pins: Pins, device: torch.device) -> PromptEncoder:
        from runner.vision.prompts import T5AndClips

        return T5AndClips(self, pins, device, t5="_3", clips=("", "_2"))


class OneEncoder(PromptEncoderSpec, Published):
    """Its pooled vector is as wide as its tokens."""

    subfolder: Subfolder
    tokenizer_subfolder: Subfolder

    @model_validator(mode="before")
    @classmethod
    def _pooled_as_wide(cls, table: Any) -> Any:
        return {"pooled_width": table["width"], **table} if isinstance(table, dict) and "width" in table else table


class Clip(OneEncoder):
    """As "clip_padded" it also gives the states of the padding, which Stable Diffusion attends to."""

    width: Count = 768
    max_tokens: Annotated[int, Field(ge=8, le=4096)] = 77
    subfolder: Subfolder = "text_encoder"
    tokenizer_subfolder: Subfolder = "tokenizer"

    def build(self, pins: Pins, device: torch.device) -> PromptEncoder:
        from runner.vision.prompts import OneModel

        return OneModel(self, pins, device, "CLIPTextModel")


class T5(OneEncoder):
    width: Count = 2048
    pooled_width: Count = 2048
    max_tokens: Annotated[int, Field(ge=8, le=4096)] = 120
    subfolder: Subfolder = ""
    tokenizer_subfolder: Subfolder = ""

    def build(self, pins: Pins, device: torch.device) -> PromptEncoder:
        from runner.vision.prompts import OneModel

        return OneModel(self, pins, device, "T5EncoderModel")
