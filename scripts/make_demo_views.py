"""Renders the synthetic multi-view clips in runner/demo/views: python scripts/make_demo_views.py."""

import itertools
import json
import random
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from runner.media.video import write_video
from runner.recipes.multiview.diffusion import cameras

FOLDER = Path(__file__).parents[1] / "runner" / "demo" / "views"
SIDE, VIEWS, FRAMES, RATE, TAKES, OVERSAMPLING = 32, 2, 4, 4, 3, 4
HALF_VIEW = 0.45
"""The tangent of half the field of view."""
BACKGROUND, LIGHT = torch.tensor([24.0, 24, 32]), torch.tensor([0.3, 0.45, 0.84])
COLOURS = {"red": (240, 60, 50), "green": (60, 220, 80), "blue": (70, 110, 255)}
# A solid is what lies behind all of its faces, each of which is one unit along its normal from the centre.
SOLIDS = {
    "cube": torch.cat([torch.eye(3), -torch.eye(3)]),
    "diamond": torch.tensor(list(itertools.product((-0.62, 0.62), repeat=3))),
}
# What each frame adds to the centre's y and z, and to the size.
MOTIONS = {"rises": (0, 0.07, 0), "sinks": (0, -0.07, 0), "slides": (0.07, 0, 0), "grows": (0, 0, 0.03)}


def render(faces: Tensor, centre: Tensor, colour: Tensor, camera: Tensor) -> Tensor:
    """Casts a ray through each pixel. Gives [3, SIDE, SIDE]."""
    along = ((torch.arange(SIDE * OVERSAMPLING) + 0.5) / (SIDE * OVERSAMPLING) * 2 - 1) * HALF_VIEW
    y, x = torch.meshgrid(-along, along, indexing="ij")
    rays = torch.stack([x, y, -torch.ones_like(x)], 2) @ camera[:3, :3].T
    approach = rays @ faces.T
    meets = (1 - faces @ (camera[:3, 3] - centre)) / approach
    enters, face = meets.masked_fill(approach >= 0, -torch.inf).max(2)
    hit = enters < meets.masked_fill(approach <= 0, torch.inf).amin(2)
    shade = 0.7 + 0.3 * (torch.nn.functional.normalize(faces) @ LIGHT)[face]
    pixels = torch.where(hit[..., None], shade[..., None] * colour, BACKGROUND).permute(2, 0, 1)
    return torch.nn.functional.avg_pool2d(pixels, OVERSAMPLING).round().to(torch.uint8)


def main() -> None:
    chance, entries = random.Random(0), []
    (FOLDER / "stills").mkdir(parents=True, exist_ok=True)
    for colour, solid, motion, take in itertools.product(COLOURS, SOLIDS, MOTIONS, range(TAKES)):
        angle = {"elv": round(chance.uniform(12, 18), 1), "azi_start": round(chance.uniform(-5, 5), 1)}
        size, (dy, dz, growth), files = chance.uniform(0.125, 0.135), MOTIONS[motion], []
        for view, camera in enumerate(cameras(VIEWS, angle["elv"], angle["azi_start"]).view(-1, 4, 4)):
            paint = torch.tensor(COLOURS[colour])
            frames = [
                render(SOLIDS[solid] / (size + n * growth), n * torch.tensor([0.0, dy, dz]), paint, camera)
                for n in range(FRAMES)
            ]
            files.append(f"{colour}_{solid}_{motion}_{take}_{view}.mp4")
            (FOLDER / files[-1]).write_bytes(write_video(torch.stack(frames), RATE))
            if (colour, solid, motion, take) == ("red", "cube", "rises", 0):
                Image.fromarray(frames[0].permute(1, 2, 0).numpy()).save(FOLDER / f"stills/{view}.png")
        entries.append({"data_path": files, "text_prompt": f"a {colour} {solid} {motion}", "angle": angle})
    (FOLDER / "clips.json").write_text("[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n")


if __name__ == "__main__":
    main()
