"""Draw the synthetic clips in runner/demo/video. Usage: python scripts/make_demo_video.py"""

import csv
import itertools
import random
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from runner.media.images import as_tensor
from runner.media.video import write_video

FOLDER = Path(__file__).parents[1] / "runner" / "demo" / "video"
SIDE, FRAMES, FPS, TAKES = 32, 5, 4, 4
OVERSAMPLING = 8
BACKGROUND = (24, 24, 32)
COLORS = {"red": (240, 60, 50), "green": (60, 220, 80), "blue": (70, 110, 255)}
SHAPES = ("square", "cross")
# For each folder and caption, the change per frame in x, y and radius.
MOTIONS: dict[str, dict[str, tuple[float, float, float]]] = {
    "moving": {"moves left": (-2, 0, 0), "moves right": (2, 0, 0), "moves up": (0, -2, 0), "moves down": (0, 2, 0)},
    "growing": {"grows": (0, 0, 1.75)},
}


def frame(shape: str, color: str, x: float, y: float, radius: float) -> Image.Image:
    """Return one frame with a shape centered at (x, y), antialiased by drawing it larger and downscaling."""
    image = Image.new("RGB", (SIDE * OVERSAMPLING,) * 2, BACKGROUND)
    for half_width, half_height in (
        [(radius, radius)] if shape == "square" else [(radius, radius / 3), (radius / 3, radius)]
    ):
        corners = [OVERSAMPLING * side for side in (x - half_width, y - half_height, x + half_width, y + half_height)]
        ImageDraw.Draw(image).rectangle(corners, COLORS[color])
    return image.reduce(OVERSAMPLING)


def main() -> None:
    rng = random.Random(0)
    for name, motions in MOTIONS.items():
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
        rows = [("file_name", "text")]
        for color, shape, motion, take in itertools.product(COLORS, SHAPES, motions, range(TAKES)):
            # All motions start from the same distribution, so that the first frame does not reveal the motion.
            start = (SIDE / 2 + rng.uniform(-1, 1), SIDE / 2 + rng.uniform(-1, 1), rng.uniform(6, 7))
            states = [[at + n * speed for at, speed in zip(start, motions[motion], strict=True)] for n in range(FRAMES)]
            frames = torch.stack([as_tensor(frame(shape, color, *state)) for state in states])
            file = f"{color}_{shape}_{motion.split()[-1]}_{take}.mp4"
            (FOLDER / name / file).write_bytes(write_video(frames, FPS))
            rows.append((file, f"a {color} {shape} {motion}"))
        with (FOLDER / name / "metadata.csv").open("w", newline="") as table:
            csv.writer(table, lineterminator="\n").writerows(rows)
    frame("square", "red", SIDE / 2, SIDE / 2, 6.5).save(FOLDER / "red_square.png")


if __name__ == "__main__":
    main()
