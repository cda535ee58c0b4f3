"""The config classes of the frozen encoders: `[model.vae]` and `[model.text]`."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from runner.plugin import Component, ConfigErrors, NameOrUri, PositiveFloat, PositiveInt, Spec

if TYPE_CHECKING:
    import torch

    from runner.diffusion.encoders.prompt_encoder import PromptEncoder
    from runner.diffusion.encoders.vae import Vae
    from runner.plugin import Manifest, PinnedRevisions


Factor = Annotated[int, Field(ge=1, le=64)]
MaxTokens = Annotated[int, Field(ge=8, le=4096)]
Subfolder = Annotated[str, Field(pattern=r"^([\w-][\w.-]*(/[\w-][\w.-]*)*)?$")]


class PretrainedSpec(Spec):
    """Mixin for a frozen encoder that loads published weights."""

    pretrained: NameOrUri
    """A Hugging Face Hub name or a local folder, with a subfolder for each component."""
    revision: str | None = None
    """A branch, tag or commit. By default, the newest commit at the run's first start. The run pins it either way."""
    dtype: Literal["fp32", "fp16", "bf16"] = "fp32"
    """The precision in which the encoder runs."""


class VaeSpec(Component):
    """The autoencoder between pixels and the latents that the model trains on."""

    kind: ClassVar[str] = "vae"

    @property
    @abstractmethod
    def geometry(self) -> tuple[int, int, int]:
        """(latent channels, spatial downsampling factor, temporal downsampling factor).

        The first frame is a latent frame by itself, and the temporal factor applies to the frames after it.
        """

    @abstractmethod
    def build(self, revisions: PinnedRevisions, device: torch.device) -> Vae:
        """Return the VAE. It should load its weights only on first use."""

    @property
    def num_latent_channels(self) -> int:
        return self.geometry[0]

    @property
    def spatial_factor(self) -> int:
        return self.geometry[1]

    @property
    def temporal_factor(self) -> int:
        return self.geometry[2]

    def latent_frames(self, pixel_frames: int) -> int:
        """Return a clip's length after encoding."""
        return (pixel_frames - 1) // self.temporal_factor + 1

    def pixel_frames(self, latent_frames: int) -> int:
        """Return a clip's length after decoding."""
        return (latent_frames - 1) * self.temporal_factor + 1


class Pixels(VaeSpec):
    """Average pooling in place of a VAE. It has no weights, which suits demos and tests."""

    space: Factor = 4
    """The spatial downsampling factor: a latent position covers `space` by `space` pixels."""
    detail: Factor = 1
    """Each latent position holds the mean colors of `detail` by `detail` squares, in 3 · `detail`² channels."""
    time: Factor = 1
    """The temporal downsampling factor, for the frames after the first."""
    scale: PositiveFloat = 1.0
    """The latents' scaling factor."""

    @property
    def geometry(self) -> tuple[int, int, int]:
        return 3 * self.detail**2, self.space, self.time

    def build(self, revisions: PinnedRevisions, device: torch.device) -> Vae:
        from runner.diffusion.encoders.vae import PoolingAutoencoder

        return PoolingAutoencoder(self)

    def check_detail(self, manifest: Manifest) -> ConfigErrors:
        if self.space % self.detail:
            yield "detail", f"found {self.detail}, which does not divide space = {self.space}."


class PretrainedVae(VaeSpec, PretrainedSpec):
    """A published VAE that downsamples height and width by 8."""

    time: ClassVar[int]
    """The temporal downsampling factor."""

    subfolder: str = "vae"
    """The folder within `pretrained` that holds the VAE."""
    channels: PositiveInt = 16
    """The number of latent channels. It must match the weights."""

    @property
    def geometry(self) -> tuple[int, int, int]:
        return self.channels, 8, self.time


class ImageVae(PretrainedVae):
    """Any diffusers `AutoencoderKL` that downsamples by 8. It encodes each frame independently."""

    time = 1

    def build(self, revisions: PinnedRevisions, device: torch.device) -> Vae:
        from runner.diffusion.encoders.vae import ImageAutoencoder

        return ImageAutoencoder(self, revisions, device)


class PromptEncoderSpec(Component):
    """The frozen encoder that turns a caption into token embeddings and a pooled embedding."""

    kind: ClassVar[str] = "prompt_encoder"
    needs_image: ClassVar[bool] = False
    """Whether the encoder is multimodal, and reads an image with each caption."""

    width: PositiveInt = 4096
    """The dimension of the token embeddings."""
    pooled_width: PositiveInt = 768
    """The dimension of the pooled embedding."""
    max_tokens: MaxTokens = 128
    """Longer captions are truncated."""

    @abstractmethod
    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        """Return the encoder. It should load its weights only on first use."""


class Words(PromptEncoderSpec):
    """A fixed random embedding for each word. It has no weights, which suits demos and tests."""

    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.diffusion.encoders.text import RandomWordEncoder

        return RandomWordEncoder(self)


class T5Clip(PromptEncoderSpec, PretrainedSpec):
    """Token embeddings from T5 and a pooled embedding from CLIP, in FLUX's folder layout."""

    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.diffusion.encoders.text import T5AndCLIPEncoder

        return T5AndCLIPEncoder(self, revisions, device, t5_suffix="_2", clip_suffixes=("",))


class T5TwoClips(PromptEncoderSpec, PretrainedSpec):
    """Token embeddings from T5 and a pooled embedding from two CLIP models, in Stable Diffusion 3's folder layout."""

    pooled_width: PositiveInt = 2048

    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.diffusion.encoders.text import T5AndCLIPEncoder

        return T5AndCLIPEncoder(self, revisions, device, t5_suffix="_3", clip_suffixes=("", "_2"))


class SingleModelSpec(PromptEncoderSpec, PretrainedSpec):
    """One text model gives both embeddings, so `pooled_width` follows `width` unless it is set."""

    subfolder: Subfolder
    """The folder within `pretrained` that holds the model."""
    tokenizer_subfolder: Subfolder
    """The folder within `pretrained` that holds the tokenizer."""

    @model_validator(mode="before")
    @classmethod
    def _default_pooled_width(cls, table: Any) -> Any:
        return {"pooled_width": table["width"], **table} if isinstance(table, dict) and "width" in table else table


class CLIPText(SingleModelSpec):
    """CLIP's text model. `"clip_padded"` keeps the padding tokens' embeddings, which Stable Diffusion attends to."""

    width: PositiveInt = 768
    max_tokens: MaxTokens = 77
    subfolder: Subfolder = "text_encoder"
    tokenizer_subfolder: Subfolder = "tokenizer"

    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.diffusion.encoders.text import SingleModelEncoder

        return SingleModelEncoder(self, revisions, device, "CLIPTextModel")


class T5(SingleModelSpec):
    """T5's encoder. The pooled embedding is the mean of all hidden states, including the padding's, as in STAR."""

    width: PositiveInt = 2048
    pooled_width: PositiveInt = 2048
    max_tokens: MaxTokens = 120
    subfolder: Subfolder = ""
    tokenizer_subfolder: Subfolder = ""

    def build(self, revisions: PinnedRevisions, device: torch.device) -> PromptEncoder:
        from runner.diffusion.encoders.text import SingleModelEncoder

        return SingleModelEncoder(self, revisions, device, "T5EncoderModel")
