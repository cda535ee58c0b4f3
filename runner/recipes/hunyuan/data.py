"""From rows to clips. The cache holds all that dropout may ask for, so no frozen encoder runs during training.

The data has no separate still. It is latent frame 0, decoded by itself to 8-bit RGB.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.attention import Prompt
from runner.diffusion.clips import Shapes, as_pixels, first_image, image_pixels
from runner.diffusion.data import CaptionedRows, CaptionFeatures, text_cut_at
from runner.diffusion.encoders.batching import BatchedPromptEncoder, batched
from runner.diffusion.encoders.vae import Posterior, encode_all
from runner.plugin import (
    Assets,
    BatchEncoder,
    Buckets,
    DataModule,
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

BLACK = Image.new("RGB", (336, 336))
"""The encoder resizes every picture, so a black one has no size."""
_HALVED_FROM_FPS = 50
_LLAVA_PICTURE_TOKENS = 576


class HunyuanClip(NamedTuple):
    latents: Tensor
    """Scaled, as is the still."""
    still: Posterior
    prompts: Mapping[tuple[bool, ...], Prompt]
    """By whether the caption is dropped, and whether the picture is."""


def blank_clip(model: HunyuanModel, shape: tuple[int, int, int, int]) -> HunyuanClip:
    latents, text = torch.zeros(shape), model.text
    tokens = text.max_tokens + text.needs_picture * _LLAVA_PICTURE_TOKENS // model.picture_stride
    prompt = Prompt(torch.zeros(tokens, text.width), torch.zeros(text.pooled_width))
    prompts = {(no_text, no_image): prompt for no_text in (False, True) for no_image in (False, True)}
    return HunyuanClip(latents, Posterior(latents[:, :1], latents[:, :1]), prompts)  # type: ignore[arg-type]


@dataclass
class DecodedClip:
    """What both the latents and the context are made of. The VAE runs on it once."""

    frames: Tensor | None
    latents: Tensor | None = None
    """The posterior's mode."""
    still: Image.Image | None = None


class Latents(BatchEncoder[DecodedClip]):
    def __init__(self, model: HunyuanModel, buckets: Buckets, revisions: PinnedRevisions, device: torch.device) -> None:
        self.codec = model.vae.build(revisions, device)
        self.shapes = Shapes(model, buckets, 1 + model.replaces_tokens, Image.Resampling.BILINEAR)
        self.reads, self.identity = (model.reads,), ["hunyuan 1", self.codec.identity, self.shapes.identity]
        self.batch_size, self.truncations = self.shapes.batch_size(video=True), self.shapes.truncations
        self.fixed_shape = None if model.reads == "latents" else self.shapes.fixed(video=True)
        self._last: tuple[File, LoadedRow[DecodedClip]] | None = None

    def load(self, row: Row) -> LoadedRow[DecodedClip]:
        """The context asks for the same row next, so the last is kept."""
        file = row[self.reads[0]]
        if self._last is None or self._last[0] is not file:
            if self.reads == ("latents",):
                latents, sample_shape = self.shapes.stored_latents(file, PATCH)
                clip = DecodedClip(None, latents)
            else:
                frames, sample_shape = self.shapes.frames(
                    file, lambda rate: rate / 2 if rate >= _HALVED_FROM_FPS else rate
                )
                clip = DecodedClip(frames)
            self._last = file, LoadedRow(clip, sample_shape)
        return self._last[1]

    def encode_batch(self, batch: Sequence[LoadedRow[DecodedClip]]) -> list[tuple[Features, SampleShape]]:
        latents, pictures = zip(*self.latents_and_stills([clip for clip, _ in batch]), strict=True)
        stills, scale = encode_all(self.codec, [*map(image_pixels, pictures)]), self.codec.scale
        return [
            ({"latents": own * scale, "still": mean * scale, "deviation": deviation * scale}, sample_shape)
            for own, (mean, deviation), (_, sample_shape) in zip(latents, stills, batch, strict=True)
        ]

    def still(self, picture: Image.Image) -> Posterior:
        return Posterior(*(part * self.codec.scale for part in self.codec.encode(image_pixels(picture))))

    def latents_and_stills(self, clips: Sequence[DecodedClip]) -> list[tuple[Tensor, Image.Image]]:
        new = [(clip, as_pixels(clip.frames)) for clip in clips if clip.frames is not None]
        for (clip, _), posterior in zip(new, encode_all(self.codec, [pixels for _, pixels in new]), strict=True):
            clip.frames, clip.latents = None, posterior.mean
        found = []
        for clip in clips:
            assert clip.latents is not None
            clip.still = clip.still or first_image(self.codec.decode(clip.latents[:, :1]))
            found.append((clip.latents, clip.still))
        return found


class Context(BatchEncoder[tuple[str, DecodedClip]]):
    fixed_shape = SampleShape()

    def __init__(self, model: HunyuanModel, latents: Latents, text: BatchedPromptEncoder) -> None:
        self._latents, self._text, self._stride = latents, text, model.picture_stride
        self.reads, self.identity = (model.reads, "text"), [latents.identity, text.context_identity, self._stride]
        self.batch_size, self.truncations = latents.batch_size, (text_cut_at(text.context_limit),)

    def load(self, row: Row) -> LoadedRow[tuple[str, DecodedClip]]:
        return LoadedRow((row["text"], self._latents.load(row).value))

    def encode_batch(self, batch: Sequence[LoadedRow[tuple[str, DecodedClip]]]) -> list[tuple[Features, SampleShape]]:
        captions = [caption for (caption, _), _ in batch]
        stills = [still for _, still in self._latents.latents_and_stills([clip for (_, clip), _ in batch])]
        given = {
            "both": (captions, stills),
            "text": (captions, [BLACK] * len(batch)),
            "picture": ([""] * len(batch), stills),
        }
        contexts = {name: self._text.context_batch(*pair, self._stride) for name, pair in given.items()}
        return [
            ({name: own[number] for name, own in contexts.items()}, SampleShape(truncated=is_cut))
            for number, is_cut in enumerate(self._text.cuts_context(captions))
        ]

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"empty": lambda: {"neither": self._text.context("", BLACK, self._stride)}}


class ClipEncoder(DataModule):
    def __init__(self, model: HunyuanModel, buckets: Buckets, assets: Assets, device: torch.device) -> None:
        revisions = PinnedRevisions.of(assets)
        self.latents, self.text = (
            Latents(model, buckets, revisions, device),
            batched(model.text.build(revisions, device)),
        )
        self.encoders = {
            "latents": self.latents,
            "context": Context(model, self.latents, self.text),
            "pooled": CaptionFeatures(self.text, ["pooled", self.text.pooled_identity], pooled=True),
        }
        self._assets = revisions.added_to(assets)

    def dataset(self, samples: PreparedData, stats: DatasetStats) -> Clips:
        return Clips(samples, self._assets)


class Clips(CaptionedRows):
    def __init__(self, samples: PreparedData, assets: Assets) -> None:
        super().__init__(samples, {**assets, "frames": max(group.bucket[2] for group in samples.groups)})

    def __getitem__(self, row: int) -> HunyuanClip:
        samples = self._samples
        latents, pooled = samples.features("latents", row), samples.features("pooled", row)["values"]
        context = samples.features("context", row) | samples.variant("context", "empty")
        empty = samples.variant("pooled", "empty")["values"]
        prompts: dict[tuple[bool, ...], Prompt] = {
            (False, False): Prompt(context["both"], pooled),
            (False, True): Prompt(context["text"], pooled),
            (True, False): Prompt(context["picture"], empty),
            (True, True): Prompt(context["neither"], empty),
        }
        return HunyuanClip(latents["latents"], Posterior(latents["still"], latents["deviation"]), prompts)
