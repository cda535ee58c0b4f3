"""`[objective]` and `[sample]`. The defaults are the published settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.manifest.kinds import ObjectiveSpec, SamplerSpec
from runner.manifest.rules import model_of, wrong_model
from runner.manifest.spec import Conflicts, Formerly, NonNegative, Share, Uri
from runner.recipes.multiview.model_spec import MultiViewModel

if TYPE_CHECKING:
    import torch

    from runner.data.interfaces import Assets
    from runner.manifest.schema import Manifest
    from runner.train.interfaces import Objective, Sampler


class Diffusion(ObjectiveSpec):
    drop_text: Share = 0.1

    def build(self, manifest: Manifest) -> Objective[Any]:
        from runner.recipes.multiview.objective import Denoising

        return Denoising(self, multiview_model(manifest))

    def check_model(self, manifest: Manifest) -> Conflicts:
        yield from wrong_model(self, manifest, MultiViewModel, '"multiview_unet"')


Name = Annotated[str, Field(pattern=r"^[^/\\]*$")]


class DdimSampler(SamplerSpec):
    per_prompt: ClassVar[dict[str, str]] = {"names": "name"}

    stills: Uri | None = None
    """A folder with each view's first frame: 0.png, 1.png and so on."""
    name: Name = ""
    """With one, the stills are NAME_0.png and so on."""
    names: Annotated[list[Name], Formerly([])] = Field(default_factory=list)
    """A name for each prompt."""
    elevation: Annotated[float, Field(gt=-90, lt=90)] | None = None
    """In degrees. Unless given, that of the data where the stills come from there, and else 15."""
    azimuth: float | None = None
    """Of the first view. Likewise the data's, or 0."""
    steps: Annotated[int, Field(ge=1, le=500)] = 25
    guidance: NonNegative = 7.5
    passes: Annotated[int, Field(ge=1, le=100)] = 1
    """FreeInit: each later pass starts from the low frequencies of the one before."""
    fps: Annotated[float, Field(ge=0.1, le=240)] = 8.0
    format: Annotated[Literal["mp4", "gif"], Formerly("mp4")] = "mp4"
    """The original's tools take a GIF."""

    def build(self, manifest: Manifest, assets: Assets, device: torch.device) -> Sampler:
        from runner.recipes.multiview.sampler import Animator

        return Animator(self, multiview_model(manifest), assets, device)

    def check_inputs(self, manifest: Manifest) -> Conflicts:
        yield from wrong_model(self, manifest, MultiViewModel, '"multiview_unet"')
        if (self.prompts or self.name) and not self.stills:
            yield "stills", "is missing. Prompts need a first frame for each view, as with --input stills=FOLDER."


def multiview_model(manifest: Manifest) -> MultiViewModel:
    return model_of(manifest, MultiViewModel)
