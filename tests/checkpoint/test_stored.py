"""A run of each stored format must keep opening. Never regenerate these: add a folder for a new format."""

import runpy
import shutil

import pytest
from helpers import INPUTS, ROOT, cli, column, log_of, resume
from safetensors.torch import load_file

from runner.runs.checkpoints import Checkpoint
from runner.storage import Location
from runner.train import tasks


def test_format_1_opens_exports_and_resumes_with_its_releases_losses(store, tmp_path):
    """Stopped at step 2 of 4, with FSDP on 2 ranks, a LoRA, frozen weights, 8-bit moments and an EMA."""
    run = store.run("format-1")
    shutil.copytree(ROOT / "tests/stored/format-1", run.folder.uri)
    assert cli("ls").out.splitlines()[1].split()[:3] == [run.id, "stopped", "2/4"]
    assert "stopped" in cli("status", run.id).out and "step 2/4" in cli("logs", run.id).out
    tasks.export(run.folder.uri, None, "safetensors", "ema", str(tmp_path / "out"))
    assert load_file(tmp_path / "out")["blocks.0.attention.query.weight"].shape == (16, 16)

    resume(run, "parallel.type=ddp", "parallel.processes_per_node=1")
    assert column(run, "loss") == pytest.approx([2.652705, 2.341313, 2.204187, 2.100876], abs=1e-4)


def misread_speech(folder):
    """A quotation mark merges five of its ten rows, and one file is truncated."""
    shutil.copytree(INPUTS / "quote-merges-rows", folder)
    shutil.copy(INPUTS / "truncated-media-accepted/cut.wav", folder / "1.wav")
    return "6 rows for training", [1.861765, 4.949152, 1.817116, 4.722452]


def misread_video(folder):
    """Two animations are left out, three clips have wrong colours, and `data.take` is 0.9."""
    for name in ("captioned-files-vanish/video", "video-colour", "skip-reason-misleads"):
        shutil.copytree(INPUTS / name, folder, dirs_exist_ok=True)
    for file in (INPUTS / "video-colour").iterdir():
        (folder / f"{file.stem}.txt").write_text(file.stem)
    return "4 rows for training", [0.932042, 0.820503, 0.930419, 0.783243]


@pytest.mark.parametrize(("name", "write_data"), [("speech", misread_speech), ("video", misread_video)])
def test_a_run_of_reader_version_1_resumes_with_the_rows_and_pixels_that_it_had(store, tmp_path, name, write_data):
    """Stopped at step 2 of 4. The losses are those of the same release's unbroken run."""
    run = store.run(f"format-1-{name}")
    shutil.copytree(ROOT / "tests/stored" / run.id, run.folder.uri)
    rows, losses = write_data(tmp_path / "data")
    resume(run, f"data.uri={tmp_path / 'data'}")
    assert log_of(run).count(rows) == 2 and column(run, "loss") == pytest.approx(losses, abs=2e-5)


def test_a_checkpoint_of_format_2_opens():
    from runner.checkpoint.shard_files import CheckpointReader
    from runner.hub.weights import read_tensors

    stored = CheckpointReader(Checkpoint(Location.of(ROOT / "tests/stored/format-2-checkpoint"), 1), "weights")
    assert read_tensors(stored, stored.meta_tensors)["model/weight"].tolist() == [[n, n + 1] for n in range(0, 66, 2)]


def test_every_released_command_flag_key_and_function_is_still_there():
    today = runpy.run_path(str(ROOT / "scripts/record_surface.py"))["surface"]()
    recorded = set((ROOT / "tests/stored/surface.txt").read_text().splitlines())
    assert not recorded - today, "users' scripts and manifests need these"
    assert not today - recorded, "record what is new: python scripts/record_surface.py"
