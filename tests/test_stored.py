"""A run of each stored format must keep opening. Never write these again: add a folder for a new format."""

import runpy
import shutil

import pytest
from helpers import ROOT, cli, column, resume
from safetensors.torch import load_file

from runner.train import tasks


def test_format_1_opens_exports_and_goes_on_as_it_would_have(store, tmp_path):
    """Stopped at step 2 of 4, with FSDP on 2 ranks, a LoRA, frozen weights, 8-bit moments and an EMA."""
    run = store.run("format-1")
    shutil.copytree(ROOT / "tests/stored/format-1", run.folder.uri)
    assert cli("ls").out.splitlines()[1].split()[:3] == [run.id, "stopped", "2/4"]
    assert "stopped" in cli("status", run.id).out and "step 2/4" in cli("logs", run.id).out
    tasks.export(run.folder.uri, None, "safetensors", "ema", str(tmp_path / "out"))
    assert load_file(tmp_path / "out")["blocks.0.attention.query.weight"].shape == (16, 16)

    resume(run, "parallel.type=ddp", "parallel.processes_per_node=1")
    assert column(run, "loss") == pytest.approx([2.652705, 2.341313, 2.204187, 2.100876], abs=1e-4)


def test_every_released_command_flag_key_and_function_is_still_there():
    today = runpy.run_path(str(ROOT / "scripts/record_surface.py"))["surface"]()
    recorded = set((ROOT / "tests/stored/surface.txt").read_text().splitlines())
    assert not recorded - today, "users' scripts and manifests need these"
    assert not today - recorded, "record what is new: python scripts/record_surface.py"
