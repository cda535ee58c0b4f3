"""Reads and encodes the reference images of a row's `control` column, such as the source of an edit."""

from __future__ import annotations

from collections.abc import Sequence

from PIL import Image
from torch import Tensor

from runner.diffusion.family import Family
from runner.diffusion.pipeline import FrozenComponents
from runner.plugin import BatchEncoder, Features, LoadedRow, Row, SampleShape, Unreadable, read_image
from runner.recipes.diffusers.config import DiffusersModel
from runner.recipes.diffusers.family_rules import reference_files, reference_limit
from runner.recipes.diffusers.views import encode_pixels

_MAX_ASPECT_RATIO, _MIN_SIDE = 8, 64


def unusable_reference(image: Image.Image) -> str | None:
    """Say why the pipelines would refuse this reference image, if they would."""
    if min(image.size) < _MIN_SIDE or max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
        needed = f"sides of at least {_MIN_SIDE}, in a ratio of at most {_MAX_ASPECT_RATIO}"
        return f"has {image.width} by {image.height} pixels, but a reference needs {needed}"
    return None


def read_references(row: Row, model: DiffusersModel, family: Family) -> list[Image.Image]:
    """Decode the row's reference images."""
    images = []
    for file in reference_files(row, model, family):
        try:
            images.append(read_image(file))
        except Unreadable as reason:
            raise Unreadable(f"has a control image, {file.name}, that {reason}") from reason
        if problem := unusable_reference(images[-1]):
            raise Unreadable(f"has a control image, {file.name}, that {problem}")
    return images


class ReferencesEncoder(BatchEncoder[list[Image.Image]]):
    """Caches the latents of each reference image under its number. They keep the size that the pipeline gives them."""

    reads, fixed_shape, batch_size = ("control",), SampleShape(), 1

    def __init__(self, model: DiffusersModel, family: Family, components: FrozenComponents) -> None:
        self._model, self._family, self._components = model, family, components
        self.identity = ["references", family.identity, components.vision_identity, reference_limit(model, family)]

    def load(self, row: Row) -> LoadedRow[list[Image.Image]]:
        return LoadedRow(read_references(row, self._model, self._family))

    def encode_batch(self, batch: Sequence[LoadedRow[list[Image.Image]]]) -> list[tuple[Features, SampleShape]]:
        family, components = self._family, self._components

        def latents(image: Image.Image) -> Tensor:
            return encode_pixels(family, components, family.reference_pixels(components.vision, image)[:, :, None])

        return [({str(n): latents(image) for n, image in enumerate(images)}, shape) for images, shape in batch]
