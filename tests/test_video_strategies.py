"""The video recipes on real ranks, against one plain process."""

import pytest
import torch
from helpers import HUNYUAN, PYRAMID, column, replays_exactly, train

from runner.data.media.video import read_video
from runner.runs.store import Store

SHARED = ("train.steps=6", "checkpoint.every=4", "log.every=1", "schedule.warmup_steps=0", "model.heads=6")
SHARED += (
    "model.head_size=8",
    "sample.count=2",
    "sample.steps=2",
    "data.take=0.5",
    "data.held_out=0.1",
    "eval.every=6",
)
STAGED = ("train.global_batch=16", "train.micro_batch=4", "data.repeat=2", "model.pixel_frames=4", "ema.every=2")
STAGED += ("sample.later_steps=2",)
ROTARY = ("model.rotary=[4,2,2]", "model.single_blocks=1")
SD3 = (
    "model.type=pyramid_mmdit",
    "model.blocks=2",
    "model.table_size=6",
    "model.vae.type=pixels",
    "model.vae.detail=2",
)
SD3 += ("model.text.type=words", "model.text.width=8", "model.text.pooled_width=8")
RECIPES = {
    "hunyuan": (HUNYUAN, (*SHARED, *ROTARY, "train.global_batch=6", "train.micro_batch=2")),
    "flux": (PYRAMID, (*SHARED, *STAGED, *ROTARY)),
    "sd3": (PYRAMID, (*SD3, *SHARED, *STAGED)),
}
LAYOUTS = {
    "ddp": ("type=ddp", "processes_per_node=3"),
    "fsdp": ("type=fsdp", "processes_per_node=3"),
    "zero2": ("type=deepspeed", "zero_stage=2", "processes_per_node=2"),
    "zero3": ("type=deepspeed", "zero_stage=3", "processes_per_node=2"),
    # Three divides neither the text nor the video, and one rank holds the end of the first frame.
    "sequence": ("type=ddp", "processes_per_node=3", "sequence=3"),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    store, runs = Store(tmp_path_factory.mktemp("runs")), {}

    def run_of(recipe):
        manifest, settings = RECIPES[recipe]
        return runs.get(recipe) or runs.setdefault(recipe, train(store, manifest, set_all=settings))

    return store, run_of


@pytest.mark.full
@pytest.mark.parametrize(
    ("recipe", "layout"),
    [*((recipe, layout) for recipe in ("hunyuan", "flux") for layout in LAYOUTS), ("sd3", "fsdp"), ("sd3", "sequence")],
)
def test_it_follows_one_process_and_resumes_exactly(plain, recipe, layout):
    (store, run_of), (manifest, settings) = plain, RECIPES[recipe]
    alone = run_of(recipe)
    run = train(store, manifest, *(f"parallel.{setting}" for setting in LAYOUTS[layout]), set_all=settings)
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), abs=1e-4)
    assert column(run, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=1e-3)
    assert run.metrics()[-1]["eval/loss"] == pytest.approx(alone.metrics()[-1]["eval/loss"], abs=1e-4)
    ours, theirs = (read_video(each.samples / "step-00000006/1.mp4", 9).frames.float() for each in (run, alone))
    assert torch.dist(ours, theirs) < 0.1 * theirs.std() * theirs.numel() ** 0.5
    replays_exactly(run, 4)
