"""Settings that shrink the image and video demos to a few seconds each."""

import json
import shutil

from helpers import HUNYUAN, MULTIVIEW, NEXT_SCALE, PYRAMID, ROOT, TOKENIZER

BRIEF = ("train.steps=6", "checkpoint.every=4", "log.every=1", "schedule.warmup_steps=0", "sample.count=2")
BRIEF += ("data.take=0.5", "data.held_out=0.1", "eval.every=6")
SHARED = (*BRIEF, "model.heads=6", "model.head_size=8", "sample.steps=2")
MOTION_ONLY = 'train.only=["*i2v.*", "*motion_modules.*"]'
VIEWS = ("model.widths=[8,16]", "model.frames=2", "model.size=[16,16]", "sample.steps=1", "train.global_batch=3")
VIEWS += ("train.micro_batch=1", MOTION_ONLY, "model.motion.view_code=learned")
IMAGES = (*BRIEF, "train.global_batch=6", "train.micro_batch=2", "optimizer.lr=1e-3")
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
    "tokenizer": (TOKENIZER, (*IMAGES, "optimizer.type=sgd")),
    "next_scale": (NEXT_SCALE, IMAGES),
}
LAST_STAGE = {
    "next_scale": ("objective.progressive={until=0.9, first_scale=0}", "objective.keep_tokens=80", "sample.top_k=1")
}


HUNYUAN_BRIEF = ("train.steps=4", "train.global_batch=2", "train.micro_batch=2", "log.every=1", "checkpoint.every=2")
HUNYUAN_BRIEF += ("schedule.warmup_steps=0", "sample.count=1", "sample.steps=2", "data.take=0.04", "optimizer.lr=0.02")
HUNYUAN_LORA = ("lora.rank=2", "lora.alpha=6.0", "lora.init=gaussian")
MULTIVIEW_BRIEF = ("train.steps=3", "train.global_batch=1", "train.micro_batch=1", "log.every=1", "checkpoint.every=2")
MULTIVIEW_BRIEF += ("schedule.warmup_steps=0", "sample.count=1", "sample.steps=1", "model.frames=2")


def few_multiview_clips(folder, count=2):
    """Copy a few of the multi-view demo's clips. Return their table's entries, and the setting that points to it."""
    demo = ROOT / "runner/demo/views"
    entries = json.loads((demo / "clips.json").read_text())[:: 72 // count]
    for name in (name for entry in entries for name in entry["data_path"]):
        shutil.copy(demo / name, folder)
    (folder / "clips.json").write_text(json.dumps(entries))
    return entries, f"data.uri={folder}/clips.json"
