"""Render the synthetic multi-view clips in runner/demo/views. Usage: python scripts/make_demo_views.py"""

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
SIDE, VIEWS, FRAMES, FPS, TAKES, OVERSAMPLING = 32, 2, 4, 4, 3, 4
TAN_HALF_FOV = 0.45
"""The tangent of half the field of view."""
BACKGROUND, LIGHT = torch.tensor([24.0, 24, 32]), torch.tensor([0.3, 0.45, 0.84])
COLORS = {"red": (240, 60, 50), "green": (60, 220, 80), "blue": (70, 110, 255)}
# Each solid is convex: the points p, relative to its center, with normal · p <= 1 for every face normal listed here.
SOLIDS = {
    "cube": torch.cat([torch.eye(3), -torch.eye(3)]),
    "diamond": torch.tensor(list(itertools.product((-0.62, 0.62), repeat=3))),
}
# The change per frame in the center's y and z, and in the size.
MOTIONS = {"rises": (0, 0.07, 0), "sinks": (0, -0.07, 0), "slides": (0.07, 0, 0), "grows": (0, 0, 0.03)}


def render(faces: Tensor, center: Tensor, color: Tensor, camera: Tensor) -> Tensor:
    """Return a uint8 image [3, SIDE, SIDE] of a solid, by casting a ray through each pixel."""
    along = ((torch.arange(SIDE * OVERSAMPLING) + 0.5) / (SIDE * OVERSAMPLING) * 2 - 1) * TAN_HALF_FOV
    y, x = torch.meshgrid(-along, along, indexing="ij")
    rays = torch.stack([x, y, -torch.ones_like(x)], 2) @ camera[:3, :3].T
    approach = rays @ faces.T
    distances = (1 - faces @ (camera[:3, 3] - center)) / approach
    entry_distance, face = distances.masked_fill(approach >= 0, -torch.inf).max(2)
    hit = entry_distance < distances.masked_fill(approach <= 0, torch.inf).amin(2)
    shade = 0.7 + 0.3 * (torch.nn.functional.normalize(faces) @ LIGHT)[face]
    pixels = torch.where(hit[..., None], shade[..., None] * color, BACKGROUND).permute(2, 0, 1)
    return torch.nn.functional.avg_pool2d(pixels, OVERSAMPLING).round().to(torch.uint8)


def main() -> None:
    rng, entries = random.Random(0), []
    (FOLDER / "stills").mkdir(parents=True, exist_ok=True)
    for color, solid, motion, take in itertools.product(COLORS, SOLIDS, MOTIONS, range(TAKES)):
        angle = {"elv": round(rng.uniform(12, 18), 1), "azi_start": round(rng.uniform(-5, 5), 1)}
        size, (dy, dz, growth), files = rng.uniform(0.125, 0.135), MOTIONS[motion], []
        for view, camera in enumerate(cameras(VIEWS, angle["elv"], angle["azi_start"]).view(-1, 4, 4)):
            rgb = torch.tensor(COLORS[color])
            frames = [
                render(SOLIDS[solid] / (size + n * growth), n * torch.tensor([0.0, dy, dz]), rgb, camera)
                for n in range(FRAMES)
            ]
            files.append(f"{color}_{solid}_{motion}_{take}_{view}.mp4")
            (FOLDER / files[-1]).write_bytes(write_video(torch.stack(frames), FPS))
            if (color, solid, motion, take) == ("red", "cube", "rises", 0):
                Image.fromarray(frames[0].permute(1, 2, 0).numpy()).save(FOLDER / f"stills/{view}.png")
        entries.append({"data_path": files, "text_prompt": f"a {color} {solid} {motion}", "angle": angle})
    (FOLDER / "clips.json").write_text("[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n")


if __name__ == "__main__":
    main()
