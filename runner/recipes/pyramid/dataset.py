"""From rows to clips: videos, pictures or stored latents, with encoded or stored text."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from runner.data.index import Row
from runner.data.interfaces import Assets, Encoder, Features, Measures, RowEncoder, Survey, Unreadable
from runner.data.media.arrays import read_arrays
from runner.data.media.pictures import read_picture
from runner.data.pretrained import Pins
from runner.data.samples import Samples
from runner.manifest.sources import Buckets
from runner.recipes.pyramid.model_specs import PATCH, PyramidModel
from runner.vision.attention import Prompt
from runner.vision.clips import Shapes, picture_pixels
from runner.vision.codecs import Posterior
from runner.vision.datasets import Caption, CaptionedRows, stored_text

_MOST_INDEX = 100_000


class Clip(NamedTuple):
    latents: Posterior
    """Raw. A deviation without axes is 0."""
    size: tuple[int, int]
    """The height and width that they are cropped to."""
    prompt: Prompt
    empty: Prompt


def _constants(x: Tensor, model: PyramidModel) -> Tensor:
    """The shift and the scale of each frame of [..., T, h, w]."""
    later = [min(frame, 1) for frame in range(x.shape[-3])]
    return torch.tensor([model.latent_shift, model.latent_scale])[:, later, None, None]


def normalized(raw: Tensor, model: PyramidModel) -> Tensor:
    shift, scale = _constants(raw, model)
    return (raw - shift) / scale


def unnormalized(x: Tensor, model: PyramidModel) -> Tensor:
    shift, scale = _constants(x, model)
    return x * scale + shift


def blank_clip(model: PyramidModel, shape: tuple[int, int, int, int]) -> Clip:
    prompt = Prompt(torch.zeros(model.text.max_tokens, model.text.width), torch.zeros(model.text.pooled_width))
    return Clip(Posterior(torch.zeros(shape), torch.zeros(())), shape[2:], prompt, prompt)


class Latents(Encoder):
    def __init__(self, model: PyramidModel, buckets: Buckets, pins: Pins, device: torch.device) -> None:
        self.codec, self.shapes = model.vae.build(pins, device), Shapes(model, buckets, 1, Image.Resampling.BICUBIC)
        self.reads = ("video", "indices") if model.reads == "video" else (model.reads,)
        self.identity = ["pyramid 1", self.shapes.identity, model.reads != "latent" and self.codec.identity]

    def encode(self, row: Row) -> tuple[Features, Measures]:
        if "latent" in row:
            latents, measures = self.shapes.stored_latents(row["latent"], PATCH)
            posterior = Posterior(latents, torch.zeros(()))
        else:
            pixels, measures = (
                self._picture(row) if "image" in row else self.shapes.video(row["video"], None, _indices(row))
            )
            posterior = self.codec.encode(pixels)
        size = torch.tensor([measures.height, measures.width]) // self.shapes.space
        return {**posterior._asdict(), "size": size}, measures

    def _picture(self, row: Row) -> tuple[Tensor, Measures]:
        """Scaled to cover its bucket. Up to twice the bucket's length is kept, in whole latent cells."""
        picture, space = read_picture(row["image"]), self.shapes.space
        width, height = size = self.shapes.size_for(picture)
        scale = max(width / picture.width, height / picture.height)
        kept = [
            max(own, min(2 * own, math.floor(scale * side / space) * space))
            for own, side in zip(size, picture.size, strict=True)
        ]
        return picture_pixels(self.shapes.fit(picture, (kept[0], kept[1]))), Measures(width, height, 1)


def _indices(row: Row) -> list[int]:
    stated = row.get("indices", [])
    if wrong := [text for text in stated if not (text.isdecimal() and len(text) < 9 and int(text) < _MOST_INDEX)]:
        raise Unreadable(f'asks for the frame "{wrong[0][:20]}"; expected a list of numbers below {_MOST_INDEX}')
    return list(map(int, stated))


class StoredCaption(Caption):
    """A row's own features. The encoder is needed only for the empty caption, and for rows that have none."""

    def __init__(self, encode: Callable[[str], Tensor], identity: Any, name: str, width: int) -> None:
        super().__init__(encode, identity)
        self.reads, self._name, self._width = ("text", "text_fea"), name, width

    def encode(self, row: Row) -> tuple[Features, Measures]:
        if "text_fea" not in row:
            return super().encode(row)
        mask = "prompt_attention_mask" if self._name == "prompt_embed" else None
        values = stored_text(read_arrays(row["text_fea"]), self._name, mask, self._width)
        return {"values": values}, Measures()


class ClipEncoder(RowEncoder):
    def __init__(self, model: PyramidModel, buckets: Buckets, assets: Assets, device: torch.device) -> None:
        pins = Pins.of(assets)
        self.latents, self.text = Latents(model, buckets, pins, device), model.text.build(pins, device)
        context = (self.text.context, ["context", self.text.context_identity])
        pooled = (self.text.pooled, ["pooled", self.text.pooled_identity])
        self.encoders = {"latents": self.latents, "context": Caption(*context), "pooled": Caption(*pooled)}
        if model.stored_text:
            self.encoders |= {
                "context": StoredCaption(*context, "prompt_embed", model.text.width),
                "pooled": StoredCaption(*pooled, "pooled_prompt_embed", model.text.pooled_width),
            }
        self._assets = pins.added_to(assets)

    def dataset(self, samples: Samples, survey: Survey) -> Clips:
        return Clips(samples, self._assets)


class Clips(CaptionedRows):
    def __init__(self, samples: Samples, assets: Assets) -> None:
        width, height, frames, _ = max(samples.groups, key=lambda group: group.stop - group.start).bucket
        super().__init__(samples, {**assets, "size": [width, height], "frames": frames})

    def __getitem__(self, row: int) -> Clip:
        samples, latents = self._samples, self._samples.features("latents", row)
        prompt = Prompt(*(samples.features(name, row)["values"] for name in Prompt._fields))
        empty = Prompt(*(samples.variant(name, "empty")["values"] for name in Prompt._fields))
        height, width = latents["size"].tolist()
        return Clip(Posterior(latents["mean"], latents["deviation"]), (height, width), prompt, empty)

    def for_sampler(self, row: int) -> Any:
        return self[row][2:]
