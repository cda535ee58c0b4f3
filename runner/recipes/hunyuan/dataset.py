"""From rows to clips. The cache holds all that dropout may ask for, so no frozen encoder runs during training.

The data has no separate still. It is latent frame 0, decoded by itself to 8-bit RGB.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from runner.data.files import File
from runner.data.index import Row
from runner.data.interfaces import Assets, Encoder, Features, Measures, RowEncoder, Skipped, Survey, Unreadable
from runner.data.pretrained import Pins
from runner.data.samples import Samples
from runner.manifest.sources import Buckets
from runner.recipes.hunyuan.specs import PATCH, HunyuanModel
from runner.vision.attention import Prompt
from runner.vision.clips import Shapes, first_picture, picture_pixels
from runner.vision.codecs import Posterior
from runner.vision.datasets import Caption, CaptionedRows
from runner.vision.prompts import PromptEncoder

BLACK = Image.new("RGB", (336, 336))
"""The encoder resizes every picture, so a black one has no size."""
_HALVED_FROM_FPS = 50
_LLAVA_PICTURE_TOKENS = 576


class Clip(NamedTuple):
    latents: Tensor
    """Scaled, as is the still."""
    still: Posterior
    prompts: Mapping[tuple[bool, ...], Prompt]
    """By whether the caption is dropped, and whether the picture is."""


def blank_clip(model: HunyuanModel, shape: tuple[int, int, int, int]) -> Clip:
    latents, text = torch.zeros(shape), model.text
    tokens = text.max_tokens + text.needs_picture * _LLAVA_PICTURE_TOKENS // model.picture_stride
    prompt = Prompt(torch.zeros(tokens, text.width), torch.zeros(text.pooled_width))
    prompts = {(no_text, no_image): prompt for no_text in (False, True) for no_image in (False, True)}
    return Clip(latents, Posterior(latents[:, :1], latents[:, :1]), prompts)  # type: ignore[arg-type]


class Latents(Encoder):
    def __init__(self, model: HunyuanModel, buckets: Buckets, pins: Pins, device: torch.device) -> None:
        self.codec = model.vae.build(pins, device)
        self.shapes = Shapes(model, buckets, 1 + model.replaces_tokens, Image.Resampling.BILINEAR)
        self.reads, self.identity = (model.reads,), ["hunyuan 1", self.codec.identity, self.shapes.identity]
        self._last: tuple[File, tuple[Tensor, Image.Image, Measures]] | None = None

    def encode(self, row: Row) -> tuple[Features, Measures]:
        latents, picture, measures = self.read(row)
        mean, deviation = self.still(picture)
        return {"latents": latents * self.codec.scale, "still": mean, "deviation": deviation}, measures

    def still(self, picture: Image.Image) -> Posterior:
        return Posterior(*(part * self.codec.scale for part in self.codec.encode(picture_pixels(picture))))

    def read(self, row: Row) -> tuple[Tensor, Image.Image, Measures]:
        """The posterior's mode and the still. The context needs that too, so the last row's are kept."""
        file = row[self.reads[0]]
        if self._last is None or self._last[0] is not file:
            if self.reads == ("latents",):
                latents, measures = self.shapes.stored_latents(file, PATCH)
            else:
                pixels, measures = self.shapes.video(file, lambda rate: rate / 2 if rate >= _HALVED_FROM_FPS else rate)
                latents = self.codec.encode(pixels).mean
            self._last = file, (latents, first_picture(self.codec.decode(latents[:, :1])), measures)
        return self._last[1]


class Context(Encoder):
    def __init__(self, model: HunyuanModel, latents: Latents, text: PromptEncoder) -> None:
        self._latents, self._text, self._stride = latents, text, model.picture_stride
        self.reads, self.identity = (model.reads, "text"), [latents.identity, text.context_identity, self._stride]

    def encode(self, row: Row) -> tuple[Features, Measures]:
        try:
            picture = self._latents.read(row)[1]
        except (Skipped, Unreadable):
            # The latents' entry says why.
            return {}, Measures()
        given = {"both": (row["text"], picture), "text": (row["text"], BLACK), "picture": ("", picture)}
        return {name: self._text.context(*pair, self._stride) for name, pair in given.items()}, Measures()

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"empty": lambda: {"neither": self._text.context("", BLACK, self._stride)}}


class ClipEncoder(RowEncoder):
    def __init__(self, model: HunyuanModel, buckets: Buckets, assets: Assets, device: torch.device) -> None:
        pins = Pins.of(assets)
        self.latents, self.text = Latents(model, buckets, pins, device), model.text.build(pins, device)
        self.encoders = {
            "latents": self.latents,
            "context": Context(model, self.latents, self.text),
            "pooled": Caption(self.text.pooled, ["pooled", self.text.pooled_identity]),
        }
        self._assets = pins.added_to(assets)

    def dataset(self, samples: Samples, survey: Survey) -> Clips:
        return Clips(samples, self._assets)


class Clips(CaptionedRows):
    def __init__(self, samples: Samples, assets: Assets) -> None:
        super().__init__(samples, {**assets, "frames": max(group.bucket[2] for group in samples.groups)})

    def __getitem__(self, row: int) -> Clip:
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
        return Clip(latents["latents"], Posterior(latents["still"], latents["deviation"]), prompts)
