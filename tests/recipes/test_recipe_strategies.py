"""Compares the image and video recipes on several real ranks with a single process.

CI runs 3 of the cases, rotating by commit (see rotation.py). The rest are marked `exhaustive`.
"""

import itertools

import pytest
import torch
from helpers import assert_equal_up_to_rounding, pixels_of, replays_exactly, train
from rotation import commit_number, marked, rotate
from short_runs import LAST_STAGE, RECIPES

from runner.runs.store import Store

LAYOUTS = {
    "ddp": ("type=ddp", "processes_per_node=3"),
    "fsdp": ("type=fsdp", "processes_per_node=3"),
    "zero2": ("type=deepspeed", "zero_stage=2", "processes_per_node=2"),
    "zero3": ("type=deepspeed", "zero_stage=3", "processes_per_node=2"),
    # Neither the text's nor the video's token count is a multiple of 3, and the first frame ends inside a shard.
    "sequence": ("type=ddp", "processes_per_node=3", "sequence=3"),
}
CASES = [
    *itertools.product(("hunyuan", "flux", "multiview", "next_scale"), ("ddp", "fsdp", "zero3")),
    *itertools.product(("hunyuan", "flux", "sd3"), ("sequence",)),
    *(("hunyuan", "zero2"), ("sd3", "fsdp"), ("tokenizer", "fsdp"), ("tokenizer", "zero3")),
]
IN_CI = rotate(CASES, 3, commit_number())


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    store, runs = Store(tmp_path_factory.mktemp("runs")), {}

    def run_of(recipe):
        manifest, settings = RECIPES[recipe]
        return runs.get(recipe) or runs.setdefault(
            recipe, train(store, manifest, *LAST_STAGE.get(recipe, ()), set_all=settings)
        )

    return store, run_of


@pytest.mark.parametrize(("recipe", "layout"), marked(CASES, IN_CI))
def test_it_matches_one_process_and_resumes_exactly(plain, recipe, layout):
    (store, run_of), (manifest, settings) = plain, RECIPES[recipe]
    alone = run_of(recipe)
    own = (*LAST_STAGE.get(recipe, ()), *(f"parallel.{setting}" for setting in LAYOUTS[layout]))
    run = train(store, manifest, *own, set_all=settings)
    assert_equal_up_to_rounding(run, alone)
    name = "1.png" if recipe in ("tokenizer", "next_scale") else "1.mp4"
    ours, theirs = (pixels_of(each.samples / "step-00000006" / name) for each in (run, alone))
    assert torch.dist(ours, theirs) < 0.1 * theirs.std() * theirs.numel() ** 0.5
    replays_exactly(run, 4)
