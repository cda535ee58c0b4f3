"""The slow imports, done once in the fork server of ranks.py instead of in every rank."""

import atexit
import gc
import os

os.environ["DS_ACCELERATOR"] = "cpu"

import bitsandbytes  # noqa: F401
import deepspeed  # noqa: F401
import peft  # noqa: F401
import torchao.float8  # noqa: F401

import runner.parallel.fsdp
import runner.recipes.diffusers.objective
import runner.recipes.hunyuan.model
import runner.recipes.multiview.model
import runner.recipes.pyramid.model
import runner.recipes.transformers.objective
import runner.recipes.tts.objective
import runner.train.session  # noqa: F401

gc.freeze()
atexit.register(gc.unfreeze)
