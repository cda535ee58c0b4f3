"""From a view's first frame to the vector that the IP-Adapter reads. Weights are loaded on first use."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from runner.hub.weights import DTYPES
from runner.plugin import PinnedRevisions, UserError, as_tensor
from runner.recipes.multiview.config import CLIPVision, Colours


class ImageEncoder(Protocol):
    identity: Any

    def embed(self, picture: Image.Image) -> Tensor: ...


def embed_all(encoder: ImageEncoder, pictures: Sequence[Image.Image]) -> Tensor:
    if type(encoder) is ClipEmbedding:
        return encoder.embed_batch(pictures)
    return torch.stack([encoder.embed(picture) for picture in pictures])


class MeanColours:
    def __init__(self, spec: Colours) -> None:
        self._detail, self.identity = spec.detail, spec.dump()

    def embed(self, picture: Image.Image) -> Tensor:
        return F.adaptive_avg_pool2d(as_tensor(picture) / 127.5 - 1, self._detail).flatten()


class ClipEmbedding:
    def __init__(self, spec: CLIPVision, revisions: PinnedRevisions, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._folder = revisions.folder(spec.pretrained, spec.revision, spec.subfolder)
        self.identity = [spec.type, spec.dtype, spec.width, self._folder.identity]

    @cached_property
    def _model(self) -> Any:
        from transformers import CLIPVisionModelWithProjection

        model = self._folder.load_model(CLIPVisionModelWithProjection, self._device, dtype=DTYPES[self._spec.dtype])
        if (found := model.config.projection_dim) != self._spec.width:
            raise UserError(f"model.picture.width is {self._spec.width}, but {self._folder} gives {found} values.")
        return model

    def embed(self, picture: Image.Image) -> Tensor:
        return self.embed_batch([picture])[0]

    def embed_batch(self, pictures: Sequence[Image.Image]) -> Tensor:
        from transformers import CLIPImageProcessorPil

        side = self._model.config.image_size
        processor = CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side)
        pixels = processor(list(pictures), return_tensors="pt")
        return self._model(pixels.pixel_values.to(self._device, self._model.dtype)).image_embeds.float().cpu()
