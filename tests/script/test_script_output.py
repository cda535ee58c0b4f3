"""A script's output folder in MinIO. The tests write the files themselves, on a fake clock."""

import itertools
import os
import secrets
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, files_in
from safetensors.numpy import save_file
from script_jobs import write_probe

from runner import api
from runner.agent.script.mirror import OutputMirror
from runner.agent.script.program import open_output
from runner.agent.script.settling import is_truncated
from runner.launch.submit import plan_launch
from runner.runs import script_output
from runner.runs.attempt import Attempt, Health, Superseded
from runner.runs.run import Run
from runner.runs.store import Store
from runner.storage import Location

QUIET = 10
WRITES = itertools.count()


class Node:
    """One node's output folder, as restored at the start of an attempt."""

    def __init__(self, attempt, rank, parent):
        self.folder, self.said, self.now = Path(tempfile.mkdtemp(dir=parent)), [], 0
        script_output.download(attempt.run_folder, attempt.read(script_output.START)["files"], self.folder)
        self.mirror = OutputMirror(attempt, rank, self.folder, parent / "staging", QUIET, self.said.append)

    def write(self, *paths, text=None):
        for path in paths:
            (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / path).write_text(text or path)
            # The kernel's clock for files is too coarse to order writes that follow each other at once.
            os.utime(self.folder / path, (10**9 + self.now + next(WRITES) / 1000,) * 2)

    def wait(self, seconds, open_files=()):
        for now in (self.now, self.now + seconds):
            self.mirror.poll([str(self.folder / path) for path in open_files], now)
        self.now += seconds

    def exit(self, *, clean):
        self.mirror.finish(clean=clean, now=self.now)


class Job:
    def __init__(self, bucket, folder):
        self.store, self._folder = Store(f"{bucket}/{secrets.token_hex(4)}"), folder
        self.run = self.store.run("r")

    def start(self, nodes=1):
        """Open the next attempt, and return its nodes."""
        if self.run.attempts():
            attempt = self.run.latest().hand_on()
        else:
            spec = api.resolve(write_probe(self._folder / "code"), ["launch.on=external", f"parallel.nodes={nodes}"])
            attempt = plan_launch(spec, self.store, "r").open_attempt(None)
        open_output(attempt)
        return [Node(attempt, rank, self._folder) for rank in range(nodes)]

    def stored(self):
        """Return the text of each file that a resume would get."""
        files = script_output.stored_files(self.run)
        return {path: (self.run.folder / file["key"]).read().decode() for path, file in files.items() if file["key"]}

    def objects(self):
        return len((self.run.folder / script_output.OBJECTS).sizes())


@pytest.fixture
def job(bucket, tmp_path):
    return Job(bucket, tmp_path)


def test_a_checkpoint_replaces_the_previous_one_only_when_it_is_complete(job):
    (node,) = job.start()
    first, second = ({f"run/checkpoint-{step}/{name}" for name in ("model", "optimizer")} for step in (10, 20))
    node.write(*first)
    node.wait(QUIET - 1)
    assert job.stored() == {}
    node.wait(1)
    assert job.stored().keys() == first

    # accelerate deletes the old checkpoint first, and gathering the optimizer's state can take long.
    shutil.rmtree(node.folder / "run/checkpoint-10")
    node.write("run/checkpoint-20/model")
    node.wait(10 * QUIET)
    node.write("run/checkpoint-20/optimizer")
    node.wait(10 * QUIET, open_files=["run/checkpoint-20/optimizer"])
    assert job.stored().keys() == first
    node.wait(QUIET)
    assert job.stored().keys() == second and job.objects() == 2


def test_a_file_that_only_the_first_checkpoint_has_delays_only_the_second(job):
    (node,) = job.start()
    for step, names in ((1, "ab"), (2, "a"), (3, "a")):
        shutil.rmtree(node.folder / f"step_{step - 1}", ignore_errors=True)
        node.write(*(f"step_{step}/{name}" for name in names))
        node.wait(QUIET)
    assert job.stored().keys() == {"step_3/a"}


@pytest.mark.parametrize(("kept", "stored"), [(1, set()), (2, {"step_38/a"})])
def test_of_checkpoints_that_never_settle_a_complete_one_is_uploaded_or_there_is_a_warning(job, kept, stored):
    (node,) = job.start()
    for step in range(1, 40):
        node.write(f"step_{step}/a")
        shutil.rmtree(node.folder / f"step_{step - kept}", ignore_errors=True)
        node.now += QUIET - 1
        node.mirror.poll((), node.now)
    assert job.stored().keys() == stored and ("script.quiet_seconds" in node.said[0]) == (not stored)


def test_files_that_always_change_do_not_block_a_snapshot(job):
    (node,) = job.start()
    node.write("model")
    for second in range(2 * QUIET):
        node.write("train.log", "counter", text=str(second))
        node.write(f"samples/{second}.png")
        node.wait(1, open_files=["train.log"])
    node.wait(QUIET // 2)
    assert job.stored().keys() == {"model", "train.log", "counter"}


def test_a_file_that_changes_during_its_upload_is_not_committed(job, monkeypatch):
    (node,) = job.start()
    node.write("model", "optimizer")
    send = node.mirror._send

    def overwrite_and_send(path, *arguments):
        if path == "model":
            node.write("model", text="half")
        return send(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(node.mirror, "_send", overwrite_and_send)
        node.wait(QUIET)
    assert job.stored() == {}
    node.wait(QUIET)
    assert job.stored() == {"model": "half", "optimizer": "optimizer"} and job.objects() == 2


def test_a_crash_while_saving_keeps_the_last_good_files(job):
    (node,) = job.start()
    node.write("checkpoint-1/a", "checkpoint-1/b", "model")
    node.write("state.json", text="{}")
    node.wait(QUIET)
    good = job.stored()
    shutil.rmtree(node.folder / "checkpoint-1")
    node.write("checkpoint-2/a", "train.log", "notes/done")
    node.write("model", "state.json", text='{"cut')
    node.exit(clean=False)
    assert job.stored() == good | {"train.log": "train.log", "notes/done": "notes/done"}
    assert any("while saving: checkpoint-2" in line for line in node.said)


def test_a_clean_exit_stores_the_folder_as_it_is_and_the_next_attempt_gets_it(job, tmp_path):
    (node,) = job.start()
    node.write("old", "checkpoint-1/a")
    node.wait(QUIET)
    (node.folder / "old").unlink()
    node.write("a [1]*?/é $x", "checkpoint-2/a")
    (node.folder / "last").symlink_to("checkpoint-2")
    node.exit(clean=True)

    (successor,) = job.start()
    assert files_in(successor.folder) == files_in(node.folder) and os.readlink(successor.folder / "last")
    assert (successor.folder / "checkpoint-1").stat().st_mtime == (node.folder / "checkpoint-1/a").stat().st_mtime
    shutil.rmtree(successor.folder / "checkpoint-1")
    successor.exit(clean=True)
    api.find(job.run.folder.uri).download(tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files_in(successor.folder) and job.objects() == 2


def test_a_superseded_attempt_changes_nothing_and_gc_frees_its_uploads(job):
    (old,) = job.start()
    old.write("model", text="good")
    old.wait(QUIET)
    job.start()
    old.write("model", text="stale")
    with pytest.raises(Superseded):
        old.exit(clean=True)
    assert job.stored() == {"model": "good"} and job.objects() == 2
    job.run.latest().report(Health("stopped"))
    assert "unused uploads of r (1 file)" in cli("gc", "--runs", job.store.folder).out
    assert job.stored() == {"model": "good"}


def test_a_checkpoint_of_two_nodes_counts_once_both_have_uploaded_it(job):
    def save(node, rank, step):
        node.write(f"checkpoint-{step}/{'ab'[rank]}")
        node.wait(QUIET)

    first, second = job.start(nodes=2)
    save(first, 0, 1)
    save(second, 1, 1)
    shutil.rmtree(first.folder / "checkpoint-1")
    save(first, 0, 2)
    assert job.stored().keys() == {"checkpoint-1/a", "checkpoint-1/b"}
    save(second, 1, 2)
    first.wait(1)
    for rank, node in enumerate(job.start(nodes=2)):
        assert files_in(node.folder).keys() == {"checkpoint-2/a", "checkpoint-2/b"} and job.objects() == 2 + rank
        save(node, rank, 3)
    assert job.stored().keys() >= {"checkpoint-3/a", "checkpoint-3/b"}


def test_a_run_that_is_copied_to_a_file_system_keeps_its_output(job, tmp_path):
    (node,) = job.start()
    node.write("checkpoint-1/a")
    node.exit(clean=True)
    copy = Run(Location.of(tmp_path / "runs/r"))
    for path in job.run.folder.sizes():
        (job.run.folder / path).copy_to(copy.folder / path)
    open_output(Attempt(copy.folder, 1).hand_on())
    assert files_in(copy.output) == files_in(node.folder) and script_output.snapshot(copy) is None


def test_truncated_files_are_recognized(tmp_path):
    save_file({"a": np.ones(100)}, tmp_path / "a.safetensors", {"format": "np"})
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("data.pkl", "x" * 100)
    (tmp_path / "a.json").write_text('{"a": [1, 2, 3, 4, 5, 6]}')
    for file in tmp_path.iterdir():
        whole = file.read_bytes()
        for size in (len(whole), len(whole) - 3, 10, 0):
            file.write_bytes(whole[:size])
            assert is_truncated(file) == (size < len(whole)), (file, size)
