"""From rows to clips: videos, pictures or stored latents, with encoded or stored text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.attention import Prompt
from runner.diffusion.clips import Shapes, as_pixels
from runner.diffusion.data import CaptionedRows, CaptionFeatures, stored_text
from runner.diffusion.encoders.batching import BatchedPromptEncoder, batched
from runner.diffusion.encoders.vae import Posterior, encode_all
from runner.plugin import (
    Assets,
    BatchEncoder,
    Buckets,
    DataModule,
    DatasetStats,
    Features,
    LoadedRow,
    PinnedRevisions,
    PreparedData,
    Row,
    SampleShape,
    Unreadable,
    as_tensor,
    read_arrays,
    read_image,
)
from runner.recipes.pyramid.config import PATCH, PyramidModel

_MOST_INDEX = 100_000


class PyramidClip(NamedTuple):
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


def blank_clip(model: PyramidModel, shape: tuple[int, int, int, int]) -> PyramidClip:
    prompt = Prompt(torch.zeros(model.text.max_tokens, model.text.width), torch.zeros(model.text.pooled_width))
    return PyramidClip(Posterior(torch.zeros(shape), torch.zeros(())), shape[2:], prompt, prompt)


class Latents(BatchEncoder[Tensor]):
    def __init__(self, model: PyramidModel, buckets: Buckets, revisions: PinnedRevisions, device: torch.device) -> None:
        self.codec, self.shapes = (
            model.vae.build(revisions, device),
            Shapes(model, buckets, 1, Image.Resampling.BICUBIC),
        )
        self.reads = ("video", "indices") if model.reads == "video" else (model.reads,)
        self.identity = ["pyramid 1", self.shapes.identity, model.reads != "latent" and self.codec.identity]
        video = model.reads != "image"
        self.batch_size, self.truncations = self.shapes.batch_size(video=video), self.shapes.truncations
        self.fixed_shape = None if model.reads == "latent" else self.shapes.fixed(video=video)

    def load(self, row: Row) -> LoadedRow[Tensor]:
        """Stored latents, or frames [F, 3, H, W] in uint8."""
        if "latent" in row:
            return LoadedRow(*self.shapes.stored_latents(row["latent"], PATCH))
        return LoadedRow(
            *(self._picture(row) if "image" in row else self.shapes.frames(row["video"], None, _indices(row)))
        )

    def encode_batch(self, batch: Sequence[LoadedRow[Tensor]]) -> list[tuple[Features, SampleShape]]:
        if self.reads == ("latent",):
            posteriors = [Posterior(latents, torch.zeros(())) for latents, _ in batch]
        else:
            posteriors = encode_all(self.codec, [as_pixels(frames) for frames, _ in batch])
        return [
            (
                {**own._asdict(), "size": torch.tensor([sample_shape.height, sample_shape.width]) // self.shapes.space},
                sample_shape,
            )
            for own, (_, sample_shape) in zip(posteriors, batch, strict=True)
        ]

    def _picture(self, row: Row) -> tuple[Tensor, SampleShape]:
        """Scaled to cover its bucket. Up to twice the bucket's length is kept, in whole latent cells."""
        picture, space = read_image(row["image"]), self.shapes.space
        width, height = size = self.shapes.size_for(picture)
        scale = max(width / picture.width, height / picture.height)
        kept = [
            max(own, min(2 * own, math.floor(scale * side / space) * space))
            for own, side in zip(size, picture.size, strict=True)
        ]
        return as_tensor(self.shapes.fit(picture, (kept[0], kept[1])))[None], SampleShape(width, height, 1)


def _indices(row: Row) -> list[int]:
    stated = row.get("indices", [])
    if wrong := [text for text in stated if not (text.isdecimal() and len(text) < 9 and int(text) < _MOST_INDEX)]:
        raise Unreadable(f'asks for the frame "{wrong[0][:20]}"; expected a list of numbers below {_MOST_INDEX}')
    return list(map(int, stated))


class StoredCaption(CaptionFeatures):
    """A row's own features. The encoder is needed only for the empty caption, and for rows that have none."""

    reads = ("text", "text_fea")

    def __init__(self, text: BatchedPromptEncoder, identity: Any, width: int, *, pooled: bool = False) -> None:
        super().__init__(text, identity, pooled=pooled)
        self._width = width

    def load(self, row: Row) -> LoadedRow[Any]:
        if "text_fea" not in row:
            return super().load(row)
        name, mask = ("pooled_prompt_embed", None) if self._pooled else ("prompt_embed", "prompt_attention_mask")
        return LoadedRow(stored_text(read_arrays(row["text_fea"]), name, mask, self._width))


class ClipEncoder(DataModule):
    def __init__(self, model: PyramidModel, buckets: Buckets, assets: Assets, device: torch.device) -> None:
        revisions = PinnedRevisions.of(assets)
        self.latents, self.text = (
            Latents(model, buckets, revisions, device),
            batched(model.text.build(revisions, device)),
        )
        context = (self.text, ["context", self.text.context_identity])
        pooled = (self.text, ["pooled", self.text.pooled_identity])
        stored, text = model.stored_text, model.text
        self.encoders = {
            "latents": self.latents,
            "context": StoredCaption(*context, text.width) if stored else CaptionFeatures(*context),
            "pooled": (
                StoredCaption(*pooled, text.pooled_width, pooled=True)
                if stored
                else CaptionFeatures(*pooled, pooled=True)
            ),
        }
        self._assets = revisions.added_to(assets)

    def dataset(self, samples: PreparedData, stats: DatasetStats) -> Clips:
        return Clips(samples, self._assets)


class Clips(CaptionedRows):
    def __init__(self, samples: PreparedData, assets: Assets) -> None:
        width, height, frames, _ = max(samples.groups, key=lambda group: group.stop - group.start).bucket
        super().__init__(samples, {**assets, "size": [width, height], "frames": frames})

    def __getitem__(self, row: int) -> PyramidClip:
        samples, latents = self._samples, self._samples.features("latents", row)
        prompt = Prompt(*(samples.features(name, row)["values"] for name in Prompt._fields))
        empty = Prompt(*(samples.variant(name, "empty")["values"] for name in Prompt._fields))
        height, width = latents["size"].tolist()
        return PyramidClip(Posterior(latents["mean"], latents["deviation"]), (height, width), prompt, empty)

    def for_sampler(self, row: int) -> Any:
        return self[row][2:]
