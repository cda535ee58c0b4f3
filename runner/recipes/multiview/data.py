"""From rows to clips. The cache holds every frame that some start would take, and each start's picture embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from runner.diffusion.clips import as_pixels, as_sample, first_image
from runner.diffusion.data import CaptionedRows, CaptionFeatures
from runner.diffusion.encoders.batching import BatchedPromptEncoder, batched
from runner.diffusion.encoders.vae import encode_all
from runner.plugin import (
    Assets,
    BatchEncoder,
    DataModule,
    DatasetStats,
    Encoder,
    Features,
    GeneratedOutput,
    LoadedRow,
    PinnedRevisions,
    PreparedData,
    Row,
    SampleShape,
    Skipped,
    Unreadable,
    Video,
    read_video,
)
from runner.recipes.multiview.config import MultiViewModel
from runner.recipes.multiview.image_encoders import embed_all

_PREVIEW_RATE = 8


class MultiViewClip(NamedTuple):
    mean: Tensor
    """[N, C, source frames, h, w], scaled."""
    deviation: Tensor
    pictures: Tensor
    """[N, starts, width]."""
    angles: tuple[float, float]
    """The elevation and the first azimuth."""
    text: Tensor
    empty: Tensor


def blank_clip(model: MultiViewModel) -> MultiViewClip:
    latents = torch.zeros(model.views, model.vae.geometry[0], model.stride * model.frames, *model.grid)
    text = torch.zeros(model.text.max_tokens, model.text.width)
    return MultiViewClip(
        latents, latents, torch.zeros(model.views, model.stride, model.picture.size), (0, 0), text, text
    )


def side_by_side(views: Sequence[Tensor], rate: float, note: str = "") -> GeneratedOutput:
    return as_sample(torch.cat(list(views), -1), rate, note)


class Views(BatchEncoder[list[Tensor]]):
    """A row's views are encoded together."""

    reads, batch_size = ("views",), 1
    truncations = ("The views of {rows} are cut at model.source_frames",)

    def __init__(self, model: MultiViewModel, revisions: PinnedRevisions, device: torch.device) -> None:
        self._model, self.codec, self._picture = (
            model,
            model.vae.build(revisions, device),
            model.picture.build(revisions, device),
        )
        sizes = [model.views, model.frames, model.source_frames, model.size]
        self.identity = ["multiview 1", sizes, self.codec.identity, self._picture.identity]
        self.fixed_shape = SampleShape(model.size[0], model.size[1], model.frames)

    def fit(self, picture: Image.Image) -> Image.Image:
        return picture.resize((self._model.size[0], self._model.size[1]), Image.Resampling.BILINEAR)

    def read(self, row: Row) -> list[Video]:
        model = self._model
        if len(row["views"]) != model.views:
            raise Unreadable(f"has {len(row['views'])} views, but model.views is {model.views}")
        videos = [read_video(file, model.stride * model.frames, None, self.fit) for file in row["views"]]
        if len(counts := {video.source_frames for video in videos}) > 1:
            raise Unreadable(f"has views of different lengths: {min(counts)} and {max(counts)} frames")
        if min(len(video.frames) for video in videos) < model.stride * model.frames:
            raise Skipped(f"fewer than {model.stride * model.frames} frames (see model.source_frames)")
        return videos

    def features(self, views: Sequence[Tensor], starts: int) -> Features:
        """Each view is [3, frames, H, W]."""
        mean, deviation = map(torch.stack, zip(*encode_all(self.codec, views), strict=True))
        stills = [first_image(view[:, start:]) for view in views for start in range(starts)]
        return {
            "mean": self.codec.scale * mean,
            "deviation": self.codec.scale * (deviation if deviation.ndim > 1 else deviation[0]),
            "pictures": embed_all(self._picture, stills).unflatten(0, (len(views), starts)),
        }

    def load(self, row: Row) -> LoadedRow[list[Tensor]]:
        videos, (width, height) = self.read(row), self._model.size
        first = videos[0]
        is_cut = len(first.frames) < first.source_frames
        sample_shape = SampleShape(
            width, height, self._model.frames, 0, first.source_frames, first.source_seconds, is_cut
        )
        return LoadedRow([video.frames for video in videos], sample_shape)

    def encode_batch(self, batch: Sequence[LoadedRow[list[Tensor]]]) -> list[tuple[Features, SampleShape]]:
        return [
            (self.features([*map(as_pixels, views)], self._model.stride), sample_shape) for views, sample_shape in batch
        ]


class FilledContext(CaptionFeatures):
    """The UNet has no mask, so every caption is filled to one length."""

    def __init__(self, text: BatchedPromptEncoder, length: int) -> None:
        super().__init__(text, ["filled", text.context_identity])
        self._length = length

    def values(self, captions: Sequence[str]) -> list[Tensor]:
        return [F.pad(tokens, (0, 0, 0, self._length - len(tokens))) for tokens in super().values(captions)]


class Angles(Encoder):
    reads = ("elevation", "azimuth")
    identity = "multiview angles 1"

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        stated = f'has the elevation "{row["elevation"][:20]}" and the azimuth "{row["azimuth"][:20]}"'
        try:
            elevation, azimuth = (float(row[role]) for role in self.reads)
        except ValueError:
            raise Unreadable(f"{stated}; expected degrees, with a decimal point") from None
        if not (abs(elevation) < 90 and math.isfinite(azimuth)):
            raise Unreadable(f"{stated}; expected finite degrees, and an elevation between -90 and 90")
        return {"degrees": torch.tensor([elevation, azimuth], dtype=torch.float64)}, SampleShape()


class ClipEncoder(DataModule):
    def __init__(self, model: MultiViewModel, assets: Assets, device: torch.device) -> None:
        revisions = PinnedRevisions.of(assets)
        self.model, self.views, self.text = (
            model,
            Views(model, revisions, device),
            batched(model.text.build(revisions, device)),
        )
        self._context = FilledContext(self.text, model.text.max_tokens)
        self.encoders = {"views": self.views, "angles": Angles(), "text": self._context}
        self.assets = revisions.added_to(assets)

    def context(self, caption: str) -> Tensor:
        return self._context.values([caption])[0]

    def dataset(self, samples: PreparedData, stats: DatasetStats) -> Clips:
        return Clips(samples, self)


class Clips(CaptionedRows):
    def __init__(self, samples: PreparedData, encoder: ClipEncoder) -> None:
        super().__init__(samples, encoder.assets)
        self._encoder = encoder

    def __getitem__(self, row: int) -> MultiViewClip:
        samples, views = self._samples, self._samples.features("views", row)
        elevation, azimuth = samples.features("angles", row)["degrees"].tolist()
        texts = (samples.features("text", row)["values"].float(), samples.variant("text", "empty")["values"].float())
        deviation = views["deviation"].expand_as(views["mean"])
        return MultiViewClip(views["mean"], deviation, views["pictures"], (elevation, azimuth), *texts)

    def preview(self, row: int) -> tuple[str, GeneratedOutput]:
        cells, stride = self._samples.index[row], self._encoder.model.stride
        views = [as_pixels(video.frames[::stride]) for video in self._encoder.views.read(cells)]
        return cells["text"], side_by_side(views, _PREVIEW_RATE)
