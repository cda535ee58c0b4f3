"""`runner check --model` against what ranks really use. `pytest -m measure -s` gives the figures in docs/scaling.md."""

import contextlib
import ctypes
import json
import re
import shlex
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import STAGE1, STAGE2, cli, options, resume, train

from runner.manifest.resolve import resolve
from runner.train import tasks
from runner.train.memory.estimate import Estimator

LAYOUTS = {
    "ddp": [],
    "fsdp": ["parallel.type=fsdp"],
    "fsdp, gradients": ["parallel.type=fsdp", "parallel.sharding=gradients"],
    **{f"zero {stage}": ["parallel.type=deepspeed", f"parallel.zero_stage={stage}"] for stage in (1, 2, 3)},
    "fsdp, activation checkpointing, 8-bit": [
        "parallel.type=fsdp",
        "train.activation_checkpointing=true",
        "optimizer.type=adamw8bit",
    ],
    "ddp, LoRA, NF4": ["lora.rank=16", "precision.frozen=nf4"],
}
WIDE = ("model.heads=8", "model.modulation_rank=128", "model.max_frames=128", "model.text.max_tokens=32")
SIZES = {
    "200M": ("model.width=768", "model.mlp_width=3072", "model.blocks=18"),
    "20M": ("model.width=384", "model.mlp_width=1024", "model.blocks=8"),
}


class _Malloc(ctypes.Structure):
    """glibc's `struct mallinfo2`, of which only hblkhd (`mapped`) and uordblks (`used`) are read."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h"))


def resident_peak():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@contextlib.contextmanager
def measuring(file):
    """Record malloc's peak during a step and the process's peak resident memory, both relative to the start."""
    from runner.train.loop import Loop

    libc, over, stepping, peak = ctypes.CDLL(None), threading.Event(), threading.Event(), [0]
    libc.mallinfo2.restype = _Malloc

    def allocated():
        info = libc.mallinfo2()
        return info.mapped + info.used

    def watch():
        while not over.wait(0.001):
            if stepping.is_set():
                peak[0] = max(peak[0], allocated() - before)

    def watched(method):
        def run(*arguments):
            stepping.set()
            result = method(*arguments)
            stepping.clear()
            return result

        return run

    before, at_start = allocated(), resident_peak()
    threading.Thread(target=watch).start()
    steps = mock.patch.multiple(Loop, accumulate=watched(Loop.accumulate), update=watched(Loop.update))
    # A checkpoint's staging memory is on the host, so on a GPU it would not count toward a step's memory.
    with steps, mock.patch("runner.checkpoint.save.Saver.reserve"):
        yield
    over.set()
    with file.open("a") as lines:
        print(json.dumps({"tensors": peak[0], "resident": resident_peak() - at_start}), file=lines)


def measure(store, folder, size, layout):
    """Run two steps and a save, then a resume, a step and a save. Every row has the largest shape."""
    np.save(folder / "row.npy", np.random.default_rng(0).standard_normal((128, 16), dtype=np.float32))
    (folder / "metadata.csv").write_text("latents,text\n" + "".join(f"row.npy,{n}{'x' * 29}\n" for n in range(4)))
    settings = [*WIDE, *SIZES[size], *LAYOUTS[layout], f"data.uri={folder}", "parallel.processes_per_node=2"]
    settings += ['model.codec={type="precomputed", dim=16, frame_rate=12.5}', "unset=eval", "unset=sample"]
    settings += ["train.steps=3", "train.global_batch=4", "train.micro_batch=2", "data.held_out=0", "checkpoint.keep=1"]
    around = partial(measuring, records_file := folder / f"{layout}.jsonl")
    resume(train(store, STAGE1, *settings, stop_after=2, around=around), around=around).remove()
    records = [json.loads(line) for line in records_file.read_text().splitlines()]
    found = {key: max(record[key] for record in records) for key in ("resident", "tensors")}
    found["estimate"] = Estimator().estimate(resolve(STAGE1, settings).manifest).peak
    print(f"\n| {layout} | {' | '.join(f'{value / 2**30:.2f}' for value in found.values())} |")
    return found


@pytest.mark.parametrize(
    "size", [pytest.param("20M", marks=pytest.mark.full), pytest.param("200M", marks=pytest.mark.measure)]
)
def test_full_sharding_needs_clearly_less_than_ddp_and_both_are_estimated(store, tmp_path, size):
    whole, sharded = (measure(store, tmp_path, size, layout) for layout in ("ddp", "fsdp"))
    assert sharded["tensors"] < 0.8 * whole["tensors"] and sharded["resident"] < 0.8 * whole["resident"]
    for found in (whole, sharded):
        assert found["estimate"] == pytest.approx(found["tensors"], rel=0.2)


@pytest.mark.measure
@pytest.mark.parametrize("layout", [*LAYOUTS][2:])
def test_the_other_layouts_are_estimated(store, tmp_path, layout):
    found = measure(store, tmp_path, "200M", layout)
    assert found["estimate"] == pytest.approx(found["tensors"], rel=0.2)


def report(*settings, manifest=STAGE1):
    return "\n".join(tasks.check_model(resolve(manifest, settings).dump())[-1])


@pytest.mark.full
def test_the_suggested_settings_fit():
    base = ("parallel.processes_per_node=2", "train.global_batch=32", "model.blocks=2", "model.text.max_tokens=64")
    assert "That fits" in report(*base, "resources.gpu_memory=1Gi")
    tight = (*base, "resources.gpu_memory=24Mi")
    named = shlex.split(report(*tight).partition("It would fit")[2].partition("with:")[2])[1::2]
    assert "train.activation_checkpointing=true" in named and "That fits" in report(*tight, *named)
    assert 1 < resolve(STAGE1, [*tight, *named]).manifest.train.micro_batch < 16
    hopeless = report(*base, "resources.gpu_memory=1Mi")
    assert "larger GPUs" in hopeless and "adamw8bit" in hopeless and "optimizer.betas=[0.9, 0.99]" in hopeless


def test_sequence_parallelism_is_estimated_without_a_process_group():
    def activations(size):
        settings = ["parallel.processes_per_node=2", f"parallel.sequence={size}", "model.blocks=1"]
        manifest = resolve(STAGE1.with_name("hunyuan_i2v_lora.toml"), [*settings, "unset=init"]).manifest
        return Estimator().estimate(manifest).parts["activations"]

    assert activations(2) < 0.8 * activations(1)


def test_the_report_gives_the_trained_fraction_and_says_what_it_leaves_out(toy):
    text = report("lora.rank=2", 'lora.targets=["blocks.0.mlp.w2"]', "unset=optimizer.groups", manifest=STAGE2)
    assert f"of which {2 * (192 + 96)} train (0.0" in text and re.search(r"critic: .* train \(100%\)", text)
    result = cli("check", toy, "--model", *options("--set", ["resources.gpu_memory=1Gi"]))
    assert result.code == 0 and "Activations are left out" in result.out
