"""The image and video demos at their full length: their samples must match their captions."""

import csv
import json
import time
from collections import defaultdict

import pytest
import torch
from helpers import HUNYUAN, MULTIVIEW, NEXT_SCALE, PYRAMID, ROOT, finish, pixels_of, spawn
from PIL import Image, ImageOps

from runner.media.images import as_tensor

DEMO = ROOT / "runner/demo"


def data_in(folder):
    """Return all clips or images under this folder by caption, in the same layout as a generated sample."""
    found = defaultdict(list)
    for table in folder.rglob("metadata.csv"):
        for row in csv.DictReader(table.read_text().splitlines()):
            file = table.with_name(row["file_name"])
            pixels = pixels_of(file) if file.suffix == ".mp4" else as_tensor(ImageOps.fit(Image.open(file), (32, 32)))
            found[row["text"]].append(pixels.float())
    for table in folder.glob("clips.json"):
        for entry in json.loads(table.read_text()):
            found[entry["text_prompt"]].append(torch.cat([pixels_of(folder / name) for name in entry["data_path"]], 3))
    return found


def fraction_nearest_to_their_caption(run, data):
    folder, correct = run.samples / f"step-{run.checkpoint().step:08}", []
    for entry in (folder / "index.json").read_json():
        sample = pixels_of(folder / entry["file"])
        nearest = min(data, key=lambda caption: (torch.stack(data[caption]) - sample).square().mean())
        correct.append(nearest == entry["prompt"])
    print(f"{run.id}: {sum(correct)} of {len(correct)} samples are nearest to their own caption, among {len(data)}.")
    return sum(correct) / len(correct)


@pytest.mark.measure
@pytest.mark.parametrize(
    ("manifest", "data"),
    [
        (HUNYUAN, "video"),
        (PYRAMID, "video"),
        (MULTIVIEW, "views"),
        (NEXT_SCALE, "pictures"),
        (NEXT_SCALE, "photographs"),
    ],
    ids=lambda value: getattr(value, "stem", value),
)
def test_the_samples_match_their_captions(store, manifest, data, request):
    folder = request.getfixturevalue("real_data") / "images" if data == "photographs" else DEMO / data
    start = time.monotonic()
    finish(spawn("launch", manifest, *["--set-all", f"data.uri={folder}"] * (data == "photographs")), timeout=600)
    print(f"{manifest.name} took {time.monotonic() - start:.0f} s.")
    runs = [run for run in store.runs() if "tokenizer" not in run.id]
    assert min(fraction_nearest_to_their_caption(run, data_in(folder)) for run in runs) >= 0.8
