"""The image encoders that give the IP-Adapter an embedding of each view's first frame. Weights load on first use."""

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
    """What `ImageEncoderSpec.build` returns."""

    identity: Any
    """JSON that changes whenever `embed` would return something else. It is part of the cache key."""

    def embed(self, image: Image.Image) -> Tensor: ...


def embed_images(encoder: ImageEncoder, images: Sequence[Image.Image]) -> Tensor:
    """Return the embeddings [N, width].

    Only `CLIPImageEncoder` itself is batched, as a subclass may override `embed`.
    """
    if type(encoder) is CLIPImageEncoder:
        return encoder.embed_batch(images)
    return torch.stack([encoder.embed(image) for image in images])


class MeanColorEncoder:
    """Average-pools the image to a small grid of colors, without any weights."""

    def __init__(self, spec: Colours) -> None:
        self._detail, self.identity = spec.detail, spec.dump()

    def embed(self, image: Image.Image) -> Tensor:
        return F.adaptive_avg_pool2d(as_tensor(image) / 127.5 - 1, self._detail).flatten()


class CLIPImageEncoder:
    """CLIP's projected image embedding."""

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

    def embed(self, image: Image.Image) -> Tensor:
        return self.embed_batch([image])[0]

    def embed_batch(self, images: Sequence[Image.Image]) -> Tensor:
        from transformers import CLIPImageProcessorPil

        side = self._model.config.image_size
        processor = CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side)
        pixels = processor(list(images), return_tensors="pt")
        return self._model(pixels.pixel_values.to(self._device, self._model.dtype)).image_embeds.float().cpu()
