"""The inputs that every video sampler has."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from runner.manifest.kinds import SamplerSpec
from runner.manifest.sources import Pixels
from runner.manifest.spec import Conflicts, Uri
from runner.vision.model_spec import Frames, VideoModel

Steps = Annotated[int, Field(ge=2, le=1000)]


class VideoSampler(SamplerSpec):
    image: Uri | None = None
    """The first frame."""
    frames: Frames | None = None
    """In pixel frames. By default as many as in training."""
    width: Pixels | None = None
    height: Pixels | None = None
    negative_prompt: str = ""
    fps: Annotated[float, Field(ge=0.1, le=240)] = 24.0

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.width, self.height) if self.width and self.height else None

    def shape_conflicts(self, model: VideoModel, cells: int) -> Conflicts:
        if self.frames:
            yield from model.frame_conflicts("frames", self.frames)
        if self.size:
            yield from model.size_conflicts("width", self.size, cells)
        elif self.width or self.height:
            yield "height" if self.width else "width", "is missing. Give width and height together."
