"""The base class of a model family: what differs between diffusers' pipelines when their denoiser is trained.

A family is registered under the entry-point group `runner.family`, by the name of its pipeline class. The defaults
describe a flow-matching text-to-image transformer on the latents of an `AutoencoderKL`. See docs/diffusers.md.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from runner.diffusion.pipeline import PipelineLayout
from runner.diffusion.timesteps import ForwardProcess, flow_process, resolution_shift
from runner.plugin import Features, UserError, suggest

Conditioning = Mapping[str, Any]
"""What a batch is conditioned on: the batched results of `encode_prompt` and `encode_condition`, under their names.

"guidance" is the [B] guidance scales of a guidance-distilled model, or None. "references" is a list of reference
latents, which may be empty. A batch with references has one sample.
"""
Shapes = dict[str, tuple[int, ...]]


class View(NamedTuple):
    """An image or a clip, as it was cropped for training."""

    pixels: Tensor
    """[1, 3, frames, height, width], from -1 to 1, on the VAE's device."""
    original_size: tuple[int, int]
    """(width, height) before scaling."""
    crop_offset: tuple[int, int]
    """(left, top) after scaling."""


class Family(ABC):
    """Adapts one diffusers pipeline. Implement `encode_prompt` and `predict`, and override what else differs."""

    version: ClassVar[int] = 1
    """Part of the cache key. Raise it when an `encode_*` method's result changes."""
    resolution = 1024
    """The default buckets have about the area of a square with this side."""
    patch = 2
    """A token covers this many latent positions in height and in width."""
    frames = 1
    """The default clip length in video frames. It is 1 for an image model."""
    frame_rate = 16.0
    """The frame rate at which generated videos are written."""
    token_limits: ClassVar[Mapping[str, int]] = {"tokenizer": 512}
    """By tokenizer, how many tokens of `templated(text)` are encoded. The main text encoder's comes first."""
    takes_text = True
    reference_counts: ClassVar[range] = range(1)
    """How many reference images, such as the source of an edit, a sample may have."""
    prompt_reads_references = False
    """Whether the text encoder is multimodal, and is given the references too."""
    takes_first_frame = False
    block_classes: ClassVar[tuple[str, ...]] = ()
    """The class names of the repeated blocks. By default, those that the denoiser declares."""
    guidance_argument = "guidance_scale"
    """The argument of the pipeline that `sample.guidance` sets."""
    density: Literal["logit_normal", "uniform"] = "logit_normal"
    """The default distribution of the training timesteps."""

    def __init__(self, layout: PipelineLayout) -> None:
        self.layout, self.config = layout, layout.config(layout.denoisers[0])
        self.scheduler = layout.config("scheduler")
        self.vae = layout.config("vae") if "vae" in layout.configs else {}
        self.identity = [layout.class_name, type(self).__qualname__, self.version]

    @abstractmethod
    def encode_prompt(self, pipeline: Any, text: str, references: Sequence[Image.Image], device: Any) -> Features:
        """Encode one caption as the pipeline's `__call__` would, under the names of its arguments.

        The tensors have no batch axis. `pipeline` has only its text components.
        """

    @abstractmethod
    def predict(self, denoiser: Any, x: Tensor, time: Tensor, given: Conditioning) -> Tensor:
        """Predict the `process`'s target, in the shape of the noisy latents `x`. `time` is [B]."""

    def templated(self, pipeline: Any, text: str) -> str:
        """Return the part of the text encoder's input that `token_limits` applies to."""
        return text

    def collate_prompts(self, prompts: Sequence[Features]) -> dict[str, Any]:
        """Batch encoded captions in float32. If their lengths differ, pad them and add a "prompt_embeds_mask"."""
        batch = {name: pad_sequence([p[name] for p in prompts], batch_first=True).float() for name in prompts[0]}
        lengths = torch.tensor([len(prompt.get("prompt_embeds", ())) for prompt in prompts])
        if lengths.min() < lengths.max():
            batch["prompt_embeds_mask"] = torch.arange(int(lengths.max())) < lengths[:, None]
        return batch

    def encode_pixels(self, pipeline: Any, pixels: Tensor) -> Tensor:
        """Map pixels [1, 3, frames, height, width] to normalized latents [1, channels, ..., h, w].

        `pipeline` has only its VAE and any image encoder.
        """
        latents = pipeline.vae.encode(pixels[:, :, 0]).latent_dist.mode()
        return (latents - (self.vae["shift_factor"] or 0)) * self.vae["scaling_factor"]

    def encode_condition(self, pipeline: Any, view: View) -> Features:
        """Return what else the denoiser is given of a sample, such as its first frame, without a batch axis."""
        return {}

    def reference_pixels(self, pipeline: Any, image: Image.Image) -> Tensor:
        """Resize a reference image as the pipeline's `__call__` would, and return it as [1, 3, height, width]."""
        raise NotImplementedError

    def scored(self, error: Tensor) -> Tensor:
        """Return the part of the squared error that counts. The rest of the latents was given clean."""
        return error

    def process(self) -> ForwardProcess:
        """Return the process that adds noise."""
        return flow_process

    def shift(self, tokens: float) -> float:
        """Return the timestep shift with which the pipeline samples this many tokens."""
        if self.scheduler.get("use_dynamic_shifting"):
            return resolution_shift(self.scheduler, tokens)
        return self.scheduler["flow_shift"] if self.scheduler.get("use_flow_sigmas") else self.scheduler.get("shift", 1)

    @property
    def takes_guidance(self) -> bool:
        """Whether the denoiser is guidance-distilled, and is given the guidance scale."""
        return bool(self.config.get("guidance_embeds"))

    @property
    def takes_negative_prompt(self) -> bool:
        """Whether the pipeline uses classifier-free guidance."""
        return not (self.takes_guidance or self.layout.index.get("is_distilled"))

    @property
    def fixed_size(self) -> tuple[int, int] | None:
        """The (width, height) of a pipeline that generates only one size."""
        return None

    @property
    def spatial_factor(self) -> int:
        """How many pixels a latent position spans."""
        return 2 ** (len(self.vae["block_out_channels"]) - 1)

    @property
    def temporal_factor(self) -> int:
        """How many video frames a latent frame spans, after the first."""
        return 1

    @property
    def size_multiple(self) -> int:
        """Widths and heights are multiples of this."""
        return self.spatial_factor * self.patch

    def latent_shape(self, width: int, height: int, frames: int) -> tuple[int, ...]:
        """Return the shape of one sample's latents."""
        return self.vae["latent_channels"], height // self.spatial_factor, width // self.spatial_factor

    def prompt_shapes(self) -> Shapes:
        """Return the shapes of the longest encoded caption, for the memory estimate."""
        return {"prompt_embeds": (max(self.token_limits.values()), self.config["joint_attention_dim"])}

    def condition_shapes(self, latents: tuple[int, ...]) -> Shapes:
        """Return the shapes that `encode_condition` gives with latents of this shape, for the memory estimate."""
        return {}

    def prompt_arguments(self, prompt: Features, negative: Features) -> dict[str, Any]:
        """Return the arguments that give the pipeline's `__call__` these encoded prompts."""
        both = prompt | {f"negative_{name}": values for name, values in negative.items()}
        return {name: values[None] for name, values in both.items()}


class CausalVaeFamily(Family):
    """A family on Wan's causal video VAE, which Qwen-Image uses too. Its latents are normalized by channel."""

    def encode_pixels(self, pipeline: Any, pixels: Tensor) -> Tensor:
        latents = pipeline.vae.encode(pixels).latent_dist.mode().float()
        mean, std = (latents.new_tensor(self.vae[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
        return (latents - mean) / std

    @property
    def spatial_factor(self) -> int:
        return self.vae.get("scale_factor_spatial") or 2 ** len(self.vae["temperal_downsample"])

    @property
    def temporal_factor(self) -> int:
        return 2 ** sum(self.vae["temperal_downsample"])

    def latent_shape(self, width: int, height: int, frames: int) -> tuple[int, ...]:
        latent_frames = (frames - 1) // self.temporal_factor + 1
        return self.vae["z_dim"], latent_frames, height // self.spatial_factor, width // self.spatial_factor


def family_of(layout: PipelineLayout) -> Family:
    """Return the adapter that is registered for this pipeline class."""
    known = {entry.name: entry for entry in entry_points(group="runner.family")}
    if layout.class_name not in known:
        raise UserError(
            f"There is no adapter for {layout.class_name}, the pipeline of {layout.source}. If another pipeline runs "
            f"the same weights, name it in model.pipeline. {suggest(layout.class_name, known)} "
            "docs/diffusers.md says how to add an adapter."
        )
    if layout.class_name != layout.index["_class_name"] and (reason := layout.misfit()):
        raise UserError(
            f"model.pipeline: a {layout.class_name} cannot run {layout.source}, a {layout.index['_class_name']}: "
            f"{reason}. Remove that key, or name a pipeline of the same family."
        )
    return known[layout.class_name].load()(layout)


def chat_prompt(tokenizer: Any, text: str, **options: Any) -> str:
    """Return the text as a user's message in the tokenizer's chat template."""
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def patchify(latents: Tensor, patch: int = 2) -> Tensor:
    """Turn latents [B, C, h, w] into tokens [B, h * w / patch², C * patch²]."""
    return F.pixel_unshuffle(latents, patch).flatten(2).transpose(1, 2)


def unpatchify(tokens: Tensor, like: Tensor, patch: int = 2) -> Tensor:
    """Invert `patchify` for latents with the shape of `like`. Any further tokens, a reference's, are dropped."""
    height, width = like.shape[-2] // patch, like.shape[-1] // patch
    grid = tokens[:, : height * width].transpose(1, 2).unflatten(2, (height, width))
    return F.pixel_shuffle(grid, patch).reshape(like.shape)


def grid_ids(*sizes: int, device: torch.device) -> Tensor:
    """Return the coordinates of every cell of a grid in row-major order, as [cells, axes], for rotary embeddings."""
    return torch.cartesian_prod(*(torch.arange(size, device=device, dtype=torch.float32) for size in sizes))
