"""HunyuanVideo-I2V's encoders and dataset.

The data has no separate conditioning image: it is latent frame 0, decoded by itself to 8-bit RGB. The cache holds the
embeddings for every combination of caption and image dropout, so no frozen encoder runs during training.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.attention import Prompt
from runner.diffusion.captions import CaptionEncoder, dummy_prompt, truncation_message
from runner.diffusion.clips import ClipReader, first_image, image_pixels
from runner.diffusion.data import CaptionedDataModule, CaptionedDataset
from runner.diffusion.encoders.prompt_encoder import BatchedPromptEncoder
from runner.diffusion.encoders.vae import Posterior, encode_clips
from runner.diffusion.latents import BucketedLatentEncoder
from runner.plugin import (
    Assets,
    BatchEncoder,
    Buckets,
    DatasetStats,
    Features,
    File,
    LoadedRow,
    PinnedRevisions,
    PreparedData,
    Row,
    SampleShape,
)
from runner.recipes.hunyuan.config import PATCH, HunyuanModel

BLACK_IMAGE = Image.new("RGB", (336, 336))
"""Stands in for a dropped image. Its size does not matter, because the prompt encoder resizes every image."""
_MIN_FPS_TO_HALVE = 50
_LLAVA_IMAGE_TOKENS = 576


class HunyuanClip(NamedTuple):
    """One training sample. Its latents are multiplied by the VAE's scaling factor."""

    latents: Tensor
    first_frame: Posterior
    """Of the conditioning image."""
    prompts: Mapping[tuple[bool, bool], Prompt]
    """Keyed by (caption dropped, image dropped)."""


def dummy_clip(model: HunyuanModel, shape: tuple[int, int, int, int]) -> HunyuanClip:
    """Return an all-zero sample with latents of this shape and the longest prompt."""
    latents = torch.zeros(shape)
    prompt = dummy_prompt(model.text, model.text.needs_image * _LLAVA_IMAGE_TOKENS // model.image_token_stride)
    prompts = {(drop_text, drop_image): prompt for drop_text in (False, True) for drop_image in (False, True)}
    return HunyuanClip(latents, Posterior(latents[:, :1], latents[:, :1]), prompts)


@dataclass
class LoadedClip:
    """A clip that the latent and the context encoder share. It keeps the VAE's results, so that the VAE runs once."""

    frames: Tensor | None
    latents: Tensor | None = None
    """The posterior's mode, unscaled."""
    image: Image.Image | None = None
    """The conditioning image."""


class HunyuanLatentEncoder(BucketedLatentEncoder[LoadedClip]):
    """Caches the clip's latents, and the posterior of its conditioning image."""

    def __init__(self, model: HunyuanModel, buckets: Buckets, revisions: PinnedRevisions, device: torch.device) -> None:
        # "token_replace" does not score frame 0, so it needs a second one.
        reader = ClipReader(model, buckets, Image.Resampling.BILINEAR, min_latent_frames=1 + model.replaces_tokens)
        super().__init__(model.vae, reader, revisions, device, precomputed=model.reads == "latents")
        self.reads, self.identity = (model.reads,), ["hunyuan 1", self.codec.identity, reader.identity]
        self._last_loaded: tuple[File, LoadedRow[LoadedClip]] | None = None

    def load(self, row: Row) -> LoadedRow[LoadedClip]:
        file = row[self.reads[0]]
        # The context encoder asks for the same row next.
        if self._last_loaded is None or self._last_loaded[0] is not file:
            if self.precomputed:
                latents, shape = self.reader.read_latents(file, PATCH)
                clip = LoadedClip(None, latents)
            else:
                frames, shape = self.reader.read_frames(file, _target_fps)
                clip = LoadedClip(frames)
            self._last_loaded = file, LoadedRow(clip, shape)
        return self._last_loaded[1]

    def encode_batch(self, batch: Sequence[LoadedRow[LoadedClip]]) -> list[tuple[Features, SampleShape]]:
        all_latents, images = zip(*self.latents_and_images([clip for clip, _ in batch]), strict=True)
        first_frames, scale = encode_clips(self.codec, [*map(image_pixels, images)]), self.codec.scale
        return [
            ({"latents": latents * scale, "still": mean * scale, "deviation": std * scale}, shape)
            for latents, (mean, std), (_, shape) in zip(all_latents, first_frames, batch, strict=True)
        ]

    def still(self, image: Image.Image) -> Posterior:
        """Return the scaled posterior of a conditioning image."""
        return self.codec.encode(image_pixels(image)).scaled(self.codec.scale)

    def latents_and_images(self, clips: Sequence[LoadedClip]) -> list[tuple[Tensor, Image.Image]]:
        """Return each clip's unscaled latents and conditioning image, computing those that it does not hold yet."""
        pending = [(clip, clip.frames) for clip in clips if clip.frames is not None]
        for (clip, _), posterior in zip(pending, self.posteriors([frames for _, frames in pending]), strict=True):
            clip.frames, clip.latents = None, posterior.mean
        results = []
        for clip in clips:
            assert clip.latents is not None
            clip.image = clip.image or first_image(self.codec.decode(clip.latents[:, :1]))
            results.append((clip.latents, clip.image))
        return results


def _target_fps(fps: float) -> float:
    return fps / 2 if fps >= _MIN_FPS_TO_HALVE else fps


class MultimodalContextEncoder(BatchEncoder[tuple[str, LoadedClip]]):
    """Caches the token embeddings of the caption and the image together, and with either or both dropped."""

    fixed_shape = SampleShape()

    def __init__(self, model: HunyuanModel, latents: HunyuanLatentEncoder, text: BatchedPromptEncoder) -> None:
        self._latents, self._text, self._stride = latents, text, model.image_token_stride
        self.reads, self.identity = (model.reads, "text"), [latents.identity, text.context_identity, self._stride]
        self.batch_size, self.truncations = latents.batch_size, (truncation_message(text.context_limit),)

    def load(self, row: Row) -> LoadedRow[tuple[str, LoadedClip]]:
        return LoadedRow((row["text"], self._latents.load(row).value))

    def encode_batch(self, batch: Sequence[LoadedRow[tuple[str, LoadedClip]]]) -> list[tuple[Features, SampleShape]]:
        captions = [caption for (caption, _), _ in batch]
        images = [image for _, image in self._latents.latents_and_images([clip for (_, clip), _ in batch])]
        inputs = {
            "both": (captions, images),
            "text": (captions, [BLACK_IMAGE] * len(batch)),
            "picture": ([""] * len(batch), images),
        }
        contexts = {name: self._text.context_batch(*pair, self._stride) for name, pair in inputs.items()}
        return [
            ({name: per_row[index] for name, per_row in contexts.items()}, SampleShape(truncated=truncated))
            for index, truncated in enumerate(self._text.truncates_context(captions))
        ]

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"empty": lambda: {"neither": self._text.context("", BLACK_IMAGE, self._stride)}}


class HunyuanDataModule(CaptionedDataModule):
    """Caches each row's latents, multimodal token embeddings and pooled caption embedding."""

    def __init__(self, model: HunyuanModel, buckets: Buckets, assets: Assets, device: torch.device) -> None:
        super().__init__(model.text, assets, device)
        self.latents = HunyuanLatentEncoder(model, buckets, self.revisions, device)
        self.encoders = {
            "latents": self.latents,
            "context": MultimodalContextEncoder(model, self.latents, self.text),
            "pooled": CaptionEncoder(self.text, pooled=True),
        }

    def dataset(self, data: PreparedData, stats: DatasetStats) -> HunyuanDataset:
        # The sampler's default length is that of the longest training clips.
        return HunyuanDataset(data, {**self.assets, "frames": max(group.bucket[2] for group in data.groups)})


class HunyuanDataset(CaptionedDataset):
    """Assembles a `HunyuanClip` from a row's cached features."""

    def __getitem__(self, row: int) -> HunyuanClip:
        latents, (pooled, empty_pooled) = self._data.features("latents", row), self.caption_features("pooled", row)
        context = self._data.features("context", row) | self._data.variant("context", "empty")
        prompts = {
            (False, False): Prompt(context["both"], pooled),
            (False, True): Prompt(context["text"], pooled),
            (True, False): Prompt(context["picture"], empty_pooled),
            (True, True): Prompt(context["neither"], empty_pooled),
        }
        return HunyuanClip(latents["latents"], Posterior(latents["still"], latents["deviation"]), prompts)
