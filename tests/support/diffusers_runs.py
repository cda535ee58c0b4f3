"""Manifests and data for the diffusers recipe, on the tiny pipelines of pipelines.py."""

import contextlib
import json
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image
from pipelines import tiny_pipeline

from runner.manifest.resolve import resolve
from runner.media.images import as_tensor
from runner.media.video import write_video

WIDTH, HEIGHT, FRAMES = 64, 32, 5
CAPTIONS = ("a photo of a dog", "cat", "a red cat, a dog, a photo", "a dog")


class Case(NamedTuple):
    pipeline: str
    unguided: dict
    """The arguments under which the pipeline uses no classifier-free guidance."""
    references: int = 0
    settings: tuple = ()


_OFF, _ZERO, _QWEN = {"guidance_scale": 1.0}, {"guidance_scale": 0.0}, {"true_cfg_scale": 1.0}
CASES = {
    "flux": Case("flux", _OFF),
    "flux2_klein": Case("flux2_klein", _OFF),
    "flux2_klein_edit": Case("flux2_klein", _OFF, 2),
    "qwen_image": Case("qwen_image", _QWEN),
    "qwen_image_edit": Case("qwen_image_edit", _QWEN, 1),
    "qwen_image_edit_plus": Case("qwen_image_edit_plus", _QWEN, 2),
    "krea2": Case("krea2", _ZERO),
    "z_image": Case("z_image", _ZERO),
    "wan": Case("wan", _OFF),
    "wan_i2v": Case("wan_i2v", _OFF),
    "wan22": Case("wan22", _OFF),
    "wan22_i2v": Case("wan22_i2v", _OFF),
    "wan22_5b": Case("wan22_ti2v", _OFF),
    "wan22_5b_i2v": Case("wan22_ti2v", _OFF, settings=("model.pipeline=WanImageToVideoPipeline",)),
    "sd3": Case("sd3", _OFF),
    "sdxl": Case("sdxl", _OFF),
    "ddpm": Case("ddpm", {}),
    "ddim": Case("ddpm", {}, settings=("model.pipeline=DDIMPipeline",)),
}

_MANIFEST = """
[model]
type = "diffusers"
pretrained = {pretrained}
[data]
uri = "data"
[train]
steps = 4
global_batch = 2
micro_batch = 2
[optimizer]
lr = 1e-3
[checkpoint]
every = 2
[log]
every = 1
trackers = []
[sample]
count = 1
steps = 2
"""


def photo(seed, width, height):
    """Return an image of smooth random colors."""
    colors = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(colors).resize((width, height), Image.Resampling.BICUBIC)


def write_clip(file, frames, seed=0):
    file.write_bytes(write_video(torch.stack([as_tensor(photo(seed + n, WIDTH, HEIGHT)) for n in range(frames)]), 16))


def write_case(name, folder, *, data=True):
    """Write a manifest for one of `CASES` and four captioned rows for it. Return the file and its `--set` options."""
    case = CASES[name]
    (file := folder / "run.toml").write_text(_MANIFEST.format(pretrained=json.dumps(str(tiny_pipeline(case.pipeline)))))
    settings = [*case.settings, *([f"data.buckets.sizes=[[{WIDTH},{HEIGHT}]]"] if case.pipeline != "ddpm" else [])]
    settings += [f"model.pixel_frames={FRAMES}"] if name.startswith("wan") else []
    settings += [f"model.references={case.references}"] if case.references else []
    (folder / "data").mkdir(exist_ok=True)
    rows = []
    for number, caption in enumerate(CAPTIONS if data else ()):
        media = folder / "data" / f"{number}.{'mp4' if name.startswith('wan') else 'png'}"
        write_clip(media, FRAMES, 10 * number) if name.startswith("wan") else photo(number, 90, 40).save(media)
        controls = [f"control-{number}-{n}.png" for n in range(case.references)]
        for n, control in enumerate(controls):
            photo(100 + number + n, 64 + 32 * number, 80).save(folder / "data" / control)
        rows.append(
            json.dumps({"file_name": media.name, "text": caption, **({"control": controls} if controls else {})})
        )
    if rows:
        (folder / "data/metadata.jsonl").write_text("\n".join(rows))
    return file, settings


def manifest_for(name, folder, *settings):
    file, own = write_case(name, folder, data=False)
    return resolve(file, [*own, *settings]).manifest


@contextlib.contextmanager
def small_references():
    """Make Qwen-Image-Edit scale references to 1/64 of the area. At a megapixel, each call takes seconds."""
    from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus

    with contextlib.ExitStack() as patches:
        for module in (pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus):

            def smaller(area, ratio, original=module.calculate_dimensions):
                return original(area / 64, ratio)

            patches.enter_context(mock.patch.object(module, "calculate_dimensions", smaller))
        yield
