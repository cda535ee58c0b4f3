"""A test recipe for captioned images or videos, with two frozen encoders whose weights are in files."""

from functools import cached_property, partial
from typing import Literal

import torch
from PIL import Image
from safetensors.torch import load_file

from runner.plugin import (
    Column,
    DataModule,
    Dataset,
    Encoder,
    LossTerm,
    ModelSpec,
    Objective,
    ObjectiveSpec,
    PinnedRevisions,
    PreparedBatch,
    SampleShape,
    Skipped,
    Uri,
    as_tensor,
    cover,
    read_image,
    read_video,
)

EVENTS = []
"""A log of (role, what its encoder loaded or encoded) in this process."""


class Frozen(Encoder):
    def __init__(self, name, file, revisions, settings):
        revisions.pin(file, None, "")
        self.reads, self.identity, self._file = (name,), [revisions.known[file], settings], file

    @cached_property
    def weight(self):
        EVENTS.append((self.reads[0], "weights"))
        return load_file(self._file)["weight"]


class Visual(Frozen):
    def __init__(self, spec, buckets, revisions):
        super().__init__(spec.media, spec.vae, revisions, buckets.dump())
        self._buckets = buckets

    def encode(self, row):
        (file,) = row.values()
        EVENTS.append((self.reads[0], file.name))
        if self.reads == ("image",):
            frames, sample_shape = as_tensor(self._fit(read_image(file)))[None], SampleShape()
        else:
            video = read_video(file, max(self._buckets.frames), 8, self._fit)
            if (count := self._buckets.frames_for(len(video.frames))) is None:
                raise Skipped("too short")
            frames = video.frames[:count]
            sample_shape = SampleShape(frames=count, source_frames=video.source_frames, seconds=video.source_seconds)
        return self._posterior(frames), sample_shape._replace(height=frames.shape[2], width=frames.shape[3])

    def variants(self, sizes):
        return {f"black {size}": partial(self._posterior, as_tensor(Image.new("RGB", size))[None]) for size in sizes}

    def _fit(self, image):
        return cover(image, self._buckets.size_for(*image.size))

    def _posterior(self, frames):
        mean, std_logits = torch.conv2d(frames / 127.5 - 1, self.weight, stride=8).chunk(2, 1)
        return {"mean": mean, "std": std_logits.sigmoid()}


class Text(Frozen):
    def encode(self, row):
        EVENTS.append(("text", row["text"]))
        return {"vector": self.weight[[0, *row["text"].encode()]].mean(0)}, SampleShape()

    def variants(self, sizes):
        return {"empty": lambda: self.encode({"text": ""})[0]}


class Gallery(DataModule, Dataset):
    def __init__(self, spec, data, assets):
        revisions = PinnedRevisions(dict(assets.get("pins", {})))
        self.encoders = {"vae": Visual(spec, data.buckets, revisions), "text": Text("text", spec.text, revisions, None)}
        self.assets, self.notes = {"pins": revisions.known}, []

    def dataset(self, data, stats):
        self._data = data
        return self

    def __getitem__(self, row):
        data, latents = self._data, self._data.features("vae", row)
        black = data.variant("vae", f"black {tuple(8 * side for side in latents['mean'].shape[:1:-1])}")
        return (
            latents,
            black["mean"],
            data.features("text", row)["vector"],
            data.variant("text", "empty")["vector"],
        )


class Painting(Objective):
    def __init__(self):
        self.phases = {"paint": ("model",)}

    def prepare(self, batch, micro_batch, draws):
        noise = draws.normal("posterior", [latents["mean"].shape for latents, *_ in batch])
        kept = (draws.uniform("dropout") > 0.3).tolist()
        # Stacking fails unless all samples of the micro-batch have the same shape.
        target = torch.stack([x["mean"] + x["std"] * n - black for (x, black, *_), n in zip(batch, noise, strict=True)])
        text = torch.stack([row[2 if keep else 3] for row, keep in zip(batch, kept, strict=True)])
        return PreparedBatch((text, target), {"error": float(target.numel())})

    def loss(self, phase, networks, inputs, carry):
        text, target = inputs
        return {"error": LossTerm((networks["model"](text)[:, None, :, None, None] - target).square().sum())}


class GalleryModel(ModelSpec):
    buckets_by = ("size", "frames")

    media: Literal["image", "video"] = "image"
    vae: Uri
    text: Uri

    def build(self):
        return torch.nn.Linear(4, 2)

    def columns(self):
        return {self.media: Column("file_name", self.media), "text": Column("text")}

    def data_module(self, data, assets, device):
        return Gallery(self, data, assets)


class GalleryObjective(ObjectiveSpec):
    def build(self, manifest):
        return Painting()
