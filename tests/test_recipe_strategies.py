"""The picture and video recipes on real ranks, against one plain process."""

import itertools

import pytest
import torch
from helpers import HUNYUAN, MULTIVIEW, NEXT_SCALE, PYRAMID, TOKENIZER, column, pixels_of, replays_exactly, train

from runner.runs.store import Store

BRIEF = ("train.steps=6", "checkpoint.every=4", "log.every=1", "schedule.warmup_steps=0", "sample.count=2")
BRIEF += ("data.take=0.5", "data.held_out=0.1", "eval.every=6")
SHARED = (*BRIEF, "model.heads=6", "model.head_size=8", "sample.steps=2")
VIEWS = ("model.widths=[8,16]", "model.frames=2", "model.size=[16,16]", "sample.steps=1", "train.global_batch=3")
VIEWS += ("train.micro_batch=1", 'train.only=["*i2v.*", "*motion_modules.*"]', "model.motion.view_code=learned")
PICTURES = (*BRIEF, "train.global_batch=6", "train.micro_batch=2", "optimizer.lr=1e-3")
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
    "multiview": (MULTIVIEW, (*BRIEF, *VIEWS)),
    "tokenizer": (TOKENIZER, (*PICTURES, "optimizer.type=sgd")),
    "next_scale": (NEXT_SCALE, PICTURES),
}
LAST_STAGE = {
    "next_scale": ("objective.progressive={until=0.9, first_scale=0}", "objective.keep_tokens=80", "sample.top_k=1")
}
LAYOUTS = {
    "ddp": ("type=ddp", "processes_per_node=3"),
    "fsdp": ("type=fsdp", "processes_per_node=3"),
    "zero2": ("type=deepspeed", "zero_stage=2", "processes_per_node=2"),
    "zero3": ("type=deepspeed", "zero_stage=3", "processes_per_node=2"),
    # Three divides neither the text nor the video, and one rank holds the end of the first frame.
    "sequence": ("type=ddp", "processes_per_node=3", "sequence=3"),
}
CASES = [
    *itertools.product(("hunyuan", "flux", "multiview", "next_scale"), ("ddp", "fsdp", "zero3")),
    *itertools.product(("hunyuan", "flux", "sd3"), ("sequence",)),
    *(("hunyuan", "zero2"), ("sd3", "fsdp"), ("tokenizer", "fsdp"), ("tokenizer", "zero3")),
]
IN_CI = {("hunyuan", "sequence"), ("flux", "fsdp"), ("multiview", "ddp"), ("next_scale", "zero3")}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    store, runs = Store(tmp_path_factory.mktemp("runs")), {}

    def run_of(recipe):
        manifest, settings = RECIPES[recipe]
        return runs.get(recipe) or runs.setdefault(
            recipe, train(store, manifest, *LAST_STAGE.get(recipe, ()), set_all=settings)
        )

    return store, run_of


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [pytest.param(*case, marks=pytest.mark.full if case in IN_CI else pytest.mark.exhaustive) for case in CASES],
)
def test_it_follows_one_process_and_resumes_exactly(plain, recipe, layout):
    (store, run_of), (manifest, settings) = plain, RECIPES[recipe]
    alone = run_of(recipe)
    own = (*LAST_STAGE.get(recipe, ()), *(f"parallel.{setting}" for setting in LAYOUTS[layout]))
    run = train(store, manifest, *own, set_all=settings)
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), abs=1e-4)
    assert column(run, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=1e-3)
    assert run.metrics()[-1]["eval/loss"] == pytest.approx(alone.metrics()[-1]["eval/loss"], abs=1e-4)
    name = "1.png" if recipe in ("tokenizer", "next_scale") else "1.mp4"
    ours, theirs = (pixels_of(each.samples / "step-00000006" / name) for each in (run, alone))
    assert torch.dist(ours, theirs) < 0.1 * theirs.std() * theirs.numel() ** 0.5
    replays_exactly(run, 4)
