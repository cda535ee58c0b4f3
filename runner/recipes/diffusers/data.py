"""The data module and the dataset: which encoders a pipeline needs, and how their cached features make a sample."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.clips import as_output, as_pixels, first_image
from runner.diffusion.data import rows_with_distinct_captions
from runner.diffusion.family import Shapes
from runner.diffusion.pipeline import FrozenComponents, PipelineLayout
from runner.hub.weights import DTYPES
from runner.plugin import (
    CACHED,
    PRIOR_ROLE,
    Assets,
    Buckets,
    DataModule,
    Dataset,
    DatasetStats,
    Encoder,
    Example,
    Features,
    GeneratedOutput,
    PinnedRevisions,
    PreparedData,
    Unreadable,
    UserError,
)
from runner.recipes.diffusers.captions import EMPTY, CaptionsEncoder, captions_of
from runner.recipes.diffusers.config import DiffusersModel
from runner.recipes.diffusers.family_rules import model_errors, reference_limit, require
from runner.recipes.diffusers.references import ReferencesEncoder, read_references
from runner.recipes.diffusers.views import Cropper, ViewsEncoder

_REFERENCE_SIDE = 1024


class TrainingSample(NamedTuple):
    """Every cached variant of one row. The objective draws one view and one prompt."""

    views: list[list[Features]]
    """For each resolution, the windows and flips."""
    prompts: list[Features]
    empty_prompt: Features
    references: list[Tensor]
    is_prior: bool = False


class CachedExample(NamedTuple):
    """What a sampler needs of a row, so that it runs no text encoder. A prompt that was not cached is empty."""

    prompt: Features
    empty_prompt: Features
    images: list[Image.Image]


def largest_sample(model: DiffusersModel, buckets: Buckets) -> TrainingSample:
    """Return an all-zero sample with the largest view, the longest caption and the most references."""
    family = model.family()
    require(model_errors(model, buckets, family))

    def zeros(shapes: Shapes) -> Features:
        return {name: torch.zeros(shape) for name, shape in shapes.items()}

    shape = family.latent_shape(*Cropper(model, buckets, family).largest())
    view, prompt = zeros({"latents": shape} | family.condition_shapes(shape)), zeros(family.prompt_shapes())
    reference_shape = family.latent_shape(_REFERENCE_SIDE, _REFERENCE_SIDE, 1)
    references = [torch.zeros(reference_shape) for _ in range(reference_limit(model, family))]
    return TrainingSample([[view]], [prompt], prompt, references)


class PipelineDataModule(DataModule):
    """Caches each row's "latents", its "text" embeddings and its "references"."""

    def __init__(self, model: DiffusersModel, buckets: Buckets, assets: Assets, device: torch.device) -> None:
        self.model, self.family, revisions = model, model.family(), PinnedRevisions.of(assets)
        require(model_errors(model, buckets, self.family))
        self.components = FrozenComponents(
            self.family.layout,
            revisions,
            model.revision,
            device,
            text_dtype=DTYPES.get(model.text_dtype, "auto"),
            vae_dtype=DTYPES[model.vae_dtype],
        )
        _require_pinned_configs(model, revisions)
        self.assets, self.cropper = revisions.added_to(assets), Cropper(model, buckets, self.family)
        self.captions = CaptionsEncoder(model, self.family, self.components)
        encoders: dict[str, Encoder] = {"latents": ViewsEncoder(model, self.cropper, self.family, self.components)}
        if self.family.takes_text:
            encoders["text"] = self.captions
        if reference_limit(model, self.family):
            encoders["references"] = ReferencesEncoder(model, self.family, self.components)
        self.encoders = encoders

    def dataset(self, data: PreparedData, stats: DatasetStats) -> PipelineDataset:
        return PipelineDataset(self, data)


def _require_pinned_configs(model: DiffusersModel, revisions: PinnedRevisions) -> None:
    """Refuse to go on if the configs that built the network are not those of the commit that the run pinned."""
    if model.pretrained.startswith("/"):
        return
    commit = revisions.known[model.pretrained]
    if PipelineLayout.read(model.pretrained, commit, model.pipeline) != model.layout():
        raise UserError(
            f"The configs of {model.pretrained} have changed on the hub since this run pinned it. "
            f"Resume with --set model.revision={commit}."
        )


def grouped(features: Features) -> dict[str, Features]:
    """Split features that are named "GROUP/NAME" into their groups."""
    groups: dict[str, Features] = {}
    for key, values in features.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = values
    return groups


def numbered(features: Features) -> list[Features]:
    """Return the groups "0", "1" and so on, in that order."""
    groups = grouped(features)
    return [groups[number] for number in sorted(filter(str.isdigit, groups), key=int)]


class PipelineDataset(Dataset):
    """Assembles a `TrainingSample` from a row's cached features."""

    def __init__(self, module: PipelineDataModule, data: PreparedData) -> None:
        self._model, self._family, self._cropper, self._data = module.model, module.family, module.cropper, data
        rows = Counter[tuple[int, int]]()
        for group in data.groups:
            rows[group.bucket[:2]] += group.stop - group.start
        size, frames = rows.most_common(1)[0][0], max(group.bucket[2] for group in data.groups)
        self.assets = {**module.assets, "size": list(size), "frames": frames}
        if not self._family.takes_text and "text" in data.index[int(data.training[0])]:
            self.notes = [f"A {self._family.layout.class_name} reads no text, so the captions are not used."]

    def __getitem__(self, row: int) -> TrainingSample:
        views = [numbered(resolution) for resolution in numbered(self._data.features("latents", row))]
        references = self._data.features("references", row) if reference_limit(self._model, self._family) else {}
        in_order = [references[str(number)] for number in range(len(references))]
        return TrainingSample(views, *self._prompts(row), in_order, PRIOR_ROLE in self._data.index[row])

    def _prompts(self, row: int) -> tuple[list[Features], Features]:
        if not self._family.takes_text:
            return [{}], {}
        features = self._data.features("text", row)
        in_rows = self._family.prompt_reads_references
        return numbered(features), grouped(features).get(EMPTY, {}) if in_rows else self._data.variant("text", EMPTY)

    def _caption(self, row: int) -> str:
        return captions_of(self._data.index[row], self._model)[0] if self._family.takes_text else ""

    def example(self, row: int) -> Example:
        cells, (prompts, empty) = self._data.index[row], self._prompts(row)
        images = read_references(cells, self._model, self._family)
        if self._family.takes_first_frame:
            images = [first_image(as_pixels(self._cropper.crops(cells).value[0][0].frames[:1]))]
        return self._caption(row), {CACHED: CachedExample(prompts[0], empty, images)}

    def examples(self, count: int) -> list[Example]:
        """Return up to `count` rows with distinct captions, held-out ones first. Prior images are left out."""
        if not self._family.takes_text:
            return [("", {})] * count
        return [self.example(row) for row in rows_with_distinct_captions(self._data, count, self._subject_caption)]

    def _subject_caption(self, row: int) -> str | None:
        try:
            return None if PRIOR_ROLE in self._data.index[row] else self._caption(row)
        except Unreadable:
            return None

    def preview(self, row: int) -> tuple[str, GeneratedOutput]:
        frames = self._cropper.crops(self._data.index[row]).value[0][0].frames
        return self._caption(row), as_output(as_pixels(frames), self._model.fps or self._family.frame_rate)
