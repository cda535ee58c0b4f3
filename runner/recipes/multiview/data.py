"""The multi-view recipe's encoders and dataset.

A training sample takes every n-th frame from a random start. So the cache holds the latents of all frames that any
start would take, and the IP-Adapter's image embedding of each possible first frame.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from runner.diffusion.captions import CaptionEncoder, dummy_prompt
from runner.diffusion.clips import as_output, as_pixels
from runner.diffusion.data import CaptionedDataModule, CaptionedDataset
from runner.diffusion.encoders.prompt_encoder import BatchedPromptEncoder
from runner.diffusion.latents import LatentEncoder
from runner.plugin import (
    Assets,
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
from runner.recipes.multiview.image_encoders import embed_images

_PREVIEW_FPS = 8


class MultiViewClip(NamedTuple):
    """One training sample, before its frames are chosen."""

    mean: Tensor
    """The posterior's mean [N views, C, source frames, h, w], multiplied by the VAE's scaling factor."""
    std: Tensor
    image_embeddings: Tensor
    """[N views, possible starts, width]."""
    angles: tuple[float, float]
    """The elevation, and the azimuth of the first view, in degrees."""
    text: Tensor
    empty_text: Tensor


def dummy_clip(model: MultiViewModel) -> MultiViewClip:
    """Return an all-zero sample."""
    latents = torch.zeros(model.views, model.vae.num_latent_channels, model.stride * model.frames, *model.grid)
    image_embeddings, text = (
        torch.zeros(model.views, model.stride, model.picture.size),
        dummy_prompt(model.text).context,
    )
    return MultiViewClip(latents, latents, image_embeddings, (0, 0), text, text)


class MultiViewLatentEncoder(LatentEncoder[list[Tensor]]):
    """Caches the posteriors and the image embeddings of a row's views. One row's views make a batch."""

    reads, batch_size = ("views",), 1
    truncations = ("The views of {rows} are cut at model.source_frames",)

    def __init__(self, model: MultiViewModel, revisions: PinnedRevisions, device: torch.device) -> None:
        super().__init__(model.vae, revisions, device)
        self._model, self._image_encoder = model, model.picture.build(revisions, device)
        sizes = [model.views, model.frames, model.source_frames, model.size]
        self.identity = ["multiview 1", sizes, self.codec.identity, self._image_encoder.identity]
        self.fixed_shape = SampleShape(model.size[0], model.size[1], model.frames)

    def resize(self, image: Image.Image) -> Image.Image:
        """Stretch the image to `model.size`."""
        return image.resize((self._model.size[0], self._model.size[1]), Image.Resampling.BILINEAR)

    def read(self, row: Row) -> list[Video]:
        """Decode the row's views, and check that they match the model and each other."""
        model, needed_frames = self._model, self._model.stride * self._model.frames
        if len(row["views"]) != model.views:
            raise Unreadable(f"has {len(row['views'])} views, but model.views is {model.views}")
        videos = [read_video(file, needed_frames, None, self.resize) for file in row["views"]]
        if len(counts := {video.source_frames for video in videos}) > 1:
            raise Unreadable(f"has views of different lengths: {min(counts)} and {max(counts)} frames")
        if min(len(video.frames) for video in videos) < needed_frames:
            raise Skipped(f"fewer than {needed_frames} frames (see model.source_frames)")
        return videos

    def features(self, views: Sequence[Tensor], starts: int) -> Features:
        """Encode views of uint8 frames [F, 3, H, W]. The first `starts` frames of each also get an image embedding."""
        mean, std = map(torch.stack, zip(*self.posteriors(views), strict=True))
        images = [Image.fromarray(frame.permute(1, 2, 0).numpy()) for view in views for frame in view[:starts]]
        return {
            "mean": self.codec.scale * mean,
            "deviation": self.codec.scale * (std if std.ndim > 1 else std[0]),
            "pictures": embed_images(self._image_encoder, images).unflatten(0, (len(views), starts)),
        }

    def load(self, row: Row) -> LoadedRow[list[Tensor]]:
        videos = self.read(row)
        first = videos[0]
        shape = SampleShape(
            width=self._model.size[0],
            height=self._model.size[1],
            frames=self._model.frames,
            source_frames=first.source_frames,
            seconds=first.source_seconds,
            truncated=len(first.frames) < first.source_frames,
        )
        return LoadedRow([video.frames for video in videos], shape)

    def encode_batch(self, batch: Sequence[LoadedRow[list[Tensor]]]) -> list[tuple[Features, SampleShape]]:
        return [(self.features(views, self._model.stride), shape) for views, shape in batch]


class PaddedCaptionEncoder(CaptionEncoder):
    """Pads every caption's token embeddings with zeros to one length, because the UNet takes no attention mask."""

    def __init__(self, text: BatchedPromptEncoder, length: int) -> None:
        super().__init__(text)
        self._length, self.identity = length, ["filled", text.context_identity]

    def embed(self, captions: Sequence[str]) -> list[Tensor]:
        return [F.pad(tokens, (0, 0, 0, self._length - len(tokens))) for tokens in super().embed(captions)]


class CameraAngleEncoder(Encoder):
    """Parses and validates a row's elevation and azimuth."""

    reads = ("elevation", "azimuth")
    identity = "multiview angles 1"

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        found = f'has the elevation "{row["elevation"][:20]}" and the azimuth "{row["azimuth"][:20]}"'
        try:
            elevation, azimuth = (float(row[role]) for role in self.reads)
        except ValueError:
            raise Unreadable(f"{found}; expected degrees, with a decimal point") from None
        if not (abs(elevation) < 90 and math.isfinite(azimuth)):
            raise Unreadable(f"{found}; expected finite degrees, and an elevation between -90 and 90")
        return {"degrees": torch.tensor([elevation, azimuth], dtype=torch.float64)}, SampleShape()


class MultiViewDataModule(CaptionedDataModule):
    """Caches each row's latents and image embeddings, camera angles and token embeddings."""

    def __init__(self, model: MultiViewModel, assets: Assets, device: torch.device) -> None:
        super().__init__(model.text, assets, device)
        self._stride = model.stride
        self.views = MultiViewLatentEncoder(model, self.revisions, device)
        self.captions = PaddedCaptionEncoder(self.text, model.text.max_tokens)
        self.encoders = {"views": self.views, "angles": CameraAngleEncoder(), "text": self.captions}

    def dataset(self, data: PreparedData, stats: DatasetStats) -> MultiViewDataset:
        return MultiViewDataset(data, self.assets, self.views, self._stride)


class MultiViewDataset(CaptionedDataset):
    """Assembles a `MultiViewClip` from a row's cached features."""

    def __init__(self, data: PreparedData, assets: Assets, views: MultiViewLatentEncoder, stride: int) -> None:
        super().__init__(data, assets)
        self._views, self._stride = views, stride

    def __getitem__(self, row: int) -> MultiViewClip:
        views, (text, empty_text) = self._data.features("views", row), self.caption_features("text", row)
        elevation, azimuth = self._data.features("angles", row)["degrees"].tolist()
        mean, std = views["mean"], views["deviation"].expand_as(views["mean"])
        return MultiViewClip(mean, std, views["pictures"], (elevation, azimuth), text.float(), empty_text.float())

    def preview(self, row: int) -> tuple[str, GeneratedOutput]:
        cells = self._data.index[row]
        views = [as_pixels(video.frames[:: self._stride]) for video in self._views.read(cells)]
        return cells["text"], as_output(torch.cat(views, -1), _PREVIEW_FPS)
