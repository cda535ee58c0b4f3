"""`[model.picture]`: what makes the IP-Adapter's vector of a view's first frame."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from runner.manifest.spec import Component, Count
from runner.vision.encoder_specs import Published, Subfolder

if TYPE_CHECKING:
    import torch

    from runner.data.pretrained import Pins
    from runner.recipes.multiview.picture_encoders import PictureEncoder


class PictureEncoderSpec(Component):
    kind: ClassVar[str] = "picture_encoder"

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def build(self, pins: Pins, device: torch.device) -> PictureEncoder: ...


class Colours(PictureEncoderSpec):
    """No weights: the mean colours of `detail` by `detail` squares."""

    detail: Annotated[int, Field(ge=1, le=16)] = 2

    @property
    def size(self) -> int:
        return 3 * self.detail**2

    def build(self, pins: Pins, device: torch.device) -> PictureEncoder:
        from runner.recipes.multiview.picture_encoders import MeanColours

        return MeanColours(self)


class ClipPicture(PictureEncoderSpec, Published):
    subfolder: Subfolder = "models/image_encoder"
    width: Count = 1024

    @property
    def size(self) -> int:
        return self.width

    def build(self, pins: Pins, device: torch.device) -> PictureEncoder:
        from runner.recipes.multiview.picture_encoders import ClipEmbedding

        return ClipEmbedding(self, pins, device)
