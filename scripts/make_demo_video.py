"""Makes the synthetic clips in runner/demo/video: python scripts/make_demo_video.py."""

import csv
import itertools
import random
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from runner.media.images import as_tensor
from runner.media.video import write_video

FOLDER = Path(__file__).parents[1] / "runner" / "demo" / "video"
SIDE, FRAMES, RATE, TAKES = 32, 5, 4, 4
OVERSAMPLING = 8
BACKGROUND = (24, 24, 32)
COLOURS = {"red": (240, 60, 50), "green": (60, 220, 80), "blue": (70, 110, 255)}
SHAPES = ("square", "cross")
# By folder and caption, what each frame adds to x, to y and to the radius.
MOTIONS: dict[str, dict[str, tuple[float, float, float]]] = {
    "moving": {"moves left": (-2, 0, 0), "moves right": (2, 0, 0), "moves up": (0, -2, 0), "moves down": (0, 2, 0)},
    "growing": {"grows": (0, 0, 1.75)},
}


def frame(shape: str, colour: str, x: float, y: float, radius: float) -> Image.Image:
    picture = Image.new("RGB", (SIDE * OVERSAMPLING,) * 2, BACKGROUND)
    for wide, high in [(radius, radius)] if shape == "square" else [(radius, radius / 3), (radius / 3, radius)]:
        corners = [OVERSAMPLING * side for side in (x - wide, y - high, x + wide, y + high)]
        ImageDraw.Draw(picture).rectangle(corners, COLOURS[colour])
    return picture.reduce(OVERSAMPLING)


def main() -> None:
    chance = random.Random(0)
    for name, motions in MOTIONS.items():
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
        rows = [("file_name", "text")]
        for colour, shape, motion, take in itertools.product(COLOURS, SHAPES, motions, range(TAKES)):
            # Every motion starts alike, so that a first frame does not give it away.
            start = (SIDE / 2 + chance.uniform(-1, 1), SIDE / 2 + chance.uniform(-1, 1), chance.uniform(6, 7))
            places = [[at + n * pace for at, pace in zip(start, motions[motion], strict=True)] for n in range(FRAMES)]
            frames = torch.stack([as_tensor(frame(shape, colour, *place)) for place in places])
            file = f"{colour}_{shape}_{motion.split()[-1]}_{take}.mp4"
            (FOLDER / name / file).write_bytes(write_video(frames, RATE))
            rows.append((file, f"a {colour} {shape} {motion}"))
        with (FOLDER / name / "metadata.csv").open("w", newline="") as table:
            csv.writer(table, lineterminator="\n").writerows(rows)
    frame("square", "red", SIDE / 2, SIDE / 2, 6.5).save(FOLDER / "red_square.png")


if __name__ == "__main__":
    main()
