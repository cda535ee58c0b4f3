"""The small video manifests, at their real length."""

import csv
import json
import time
from collections import defaultdict

import pytest
import torch
from helpers import HUNYUAN, PYRAMID, ROOT, finish, spawn

from runner.data.media.video import read_video
from runner.storage import Location


def frames(file):
    return read_video(Location.of(str(file)), 99).frames.float()


def share_nearest_to_their_caption(run):
    """The mean squared distance in pixels, to the clips of every caption that either demo has."""
    clips = defaultdict(list)
    for table in ROOT.glob("runner/demo/video/*/metadata.csv"):
        for row in csv.DictReader(table.read_text().splitlines()):
            clips[row["text"]].append(frames(table.with_name(row["file_name"])))
    folder, right = run.samples / f"step-{run.checkpoint().step:08}", []
    for entry in json.loads((folder / "index.json").read()):
        sample = frames(folder / entry["file"])
        nearest = min(clips, key=lambda caption: (torch.stack(clips[caption]) - sample).square().mean())
        right.append(nearest == entry["prompt"])
    print(f"{run.id}: {sum(right)} of {len(right)} samples are nearest to their own caption, among {len(clips)}.")
    return sum(right) / len(right)


@pytest.mark.measure
@pytest.mark.parametrize("manifest", [HUNYUAN, PYRAMID], ids=["hunyuan", "pyramid"])
def test_the_samples_do_as_their_captions_say(store, manifest, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    start = time.monotonic()
    finish(spawn("launch", manifest), timeout=600)
    print(f"{manifest.name} took {time.monotonic() - start:.0f} s.")
    assert min(map(share_nearest_to_their_caption, store.runs())) >= 0.8
