"""The small picture and video manifests, at their real length."""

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
    """By caption, all the clips or pictures under this folder, in the form of a sample."""
    found = defaultdict(list)
    for table in folder.rglob("metadata.csv"):
        for row in csv.DictReader(table.read_text().splitlines()):
            file = table.with_name(row["file_name"])
            own = pixels_of(file) if file.suffix == ".mp4" else as_tensor(ImageOps.fit(Image.open(file), (32, 32)))
            found[row["text"]].append(own.float())
    for table in folder.glob("clips.json"):
        for entry in json.loads(table.read_text()):
            found[entry["text_prompt"]].append(torch.cat([pixels_of(folder / name) for name in entry["data_path"]], 3))
    return found


def share_nearest_to_their_caption(run, data):
    folder, right = run.samples / f"step-{run.checkpoint().step:08}", []
    for entry in (folder / "index.json").read_json():
        sample = pixels_of(folder / entry["file"])
        nearest = min(data, key=lambda caption: (torch.stack(data[caption]) - sample).square().mean())
        right.append(nearest == entry["prompt"])
    print(f"{run.id}: {sum(right)} of {len(right)} samples are nearest to their own caption, among {len(data)}.")
    return sum(right) / len(right)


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
def test_the_samples_do_as_their_captions_say(store, manifest, data, request):
    folder = request.getfixturevalue("real_data") / "images" if data == "photographs" else DEMO / data
    start = time.monotonic()
    finish(spawn("launch", manifest, *["--set-all", f"data.uri={folder}"] * (data == "photographs")), timeout=600)
    print(f"{manifest.name} took {time.monotonic() - start:.0f} s.")
    runs = [run for run in store.runs() if "tokenizer" not in run.id]
    assert min(share_nearest_to_their_caption(run, data_in(folder)) for run in runs) >= 0.8
