"""Draw the synthetic images in runner/demo/pictures. Usage: python scripts/make_demo_pictures.py"""

import csv
import itertools
import random
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).parents[1] / "runner" / "demo" / "pictures"
SIDE, TAKES, OVERSAMPLING = 32, 4, 8
COLORS = {"red": (230, 50, 40), "green": (40, 190, 70), "blue": (60, 100, 250), "yellow": (240, 200, 30)}
BACKGROUNDS = {"black": (20, 20, 26), "white": (238, 238, 232)}
SHAPES = ("disc", "triangle", "cross")


def draw(shape: str, color: str, background: str, x: float, y: float, radius: float) -> Image.Image:
    """Return an image of one shape centered at (x, y), antialiased by drawing it larger and downscaling."""
    image = Image.new("RGB", (SIDE * OVERSAMPLING,) * 2, BACKGROUNDS[background])
    pen, (x, y, r) = ImageDraw.Draw(image), (OVERSAMPLING * value for value in (x, y, radius))
    if shape == "disc":
        pen.circle((x, y), r, COLORS[color])
    elif shape == "triangle":
        pen.polygon([(x, y - r), (x - r, y + r), (x + r, y + r)], COLORS[color])
    else:
        for half_width, half_height in ((r, r / 3), (r / 3, r)):
            pen.rectangle((x - half_width, y - half_height, x + half_width, y + half_height), COLORS[color])
    return image.reduce(OVERSAMPLING)


def main() -> None:
    rng, rows = random.Random(0), [("file_name", "text")]
    FOLDER.mkdir(parents=True, exist_ok=True)
    for color, shape, background, take in itertools.product(COLORS, SHAPES, BACKGROUNDS, range(TAKES)):
        x, y = (SIDE / 2 + rng.uniform(-1.5, 1.5) for _ in range(2))
        rows.append((f"{color}_{shape}_{background}_{take}.png", f"a {color} {shape} on {background}"))
        draw(shape, color, background, x, y, rng.uniform(10, 12)).save(FOLDER / rows[-1][0], optimize=True)
    with (FOLDER / "metadata.csv").open("w", newline="") as table:
        csv.writer(table, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
