"""The compile cache's files, with autotuning results in place of kernels. A TTS test resumes a run that compiles."""

import ctypes
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, train
from torch._inductor.runtime.autotune_cache import AutotuneCacheArtifact
from torch.compiler._cache import CacheArtifactManager

from runner.distributed.world import World
from runner.manifest.resolve import resolve
from runner.runs.attempt import Attempt
from runner.runs.run import Run
from runner.storage import Location
from runner.train import compile_cache


@pytest.fixture
def attempt(store, toy):
    return store.new_run("r").start_after(None, resolve(toy, []))


@pytest.fixture
def start(attempt, tmp_path_factory, monkeypatch):
    """Start a rank on a new machine with two GPUs, compile in each step, and return what it had found in its cache."""

    def start(*steps, rank=0, library=None):
        folder = tmp_path_factory.mktemp("machine")
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
        (cache := compile_cache.CompileCache(attempt, World(torch.device("cpu"), rank, 4, rank % 2, 2))).load()
        found = {file.stem: file.read_bytes() for file in folder.glob("*/*")}
        if library:
            (folder / "ab").mkdir()
            ctypes.CDLL(shutil.copy(library, folder / "ab/loaded.so"))
            (folder / "ab/half_written.so").write_bytes(b"\x7fELF")
        for kernel in steps:
            CacheArtifactManager.record_artifact(AutotuneCacheArtifact.type(), f"ab/{kernel}.json", {"kernel": kernel})
            cache.update()
        cache.close()
        return found

    return start


def files(attempt):
    folder = Run(attempt.run_folder).compiled
    return [folder / path for path in folder.sizes()]


def test_each_local_rank_gets_what_node_0_compiled_in_any_step_of_any_start(start, attempt):
    library = Path(np.fft._pocketfft_umath.__file__)
    assert start("first", "later", library=library) == {}
    start("other_gpu", rank=1)
    start("other_node", rank=2)
    found = start("first", "later", "resumed")
    assert json.loads(found["later"]) == {"kernel": "later"} and found["loaded"] == library.read_bytes()
    assert start(rank=2).keys() == {"first", "later", "resumed", "loaded"} and start(rank=3).keys() == {"other_gpu"}
    assert len(files(attempt)) == 4


def test_a_corrupt_file_is_named_and_replaced_and_another_platforms_files_are_not_read(start, attempt, capsys):
    start("a")
    (corrupt,) = files(attempt)
    start("b")
    corrupt.write(corrupt.read()[:-1])
    assert start("a").keys() == {"b"} and f"Skipping {corrupt}, which is corrupt" in capsys.readouterr().out
    assert start().keys() == {"a", "b"} and not capsys.readouterr().out
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compile_cache, "package_versions", lambda: {"torch": "99"})
        assert start() == {}


def test_a_failing_store_a_full_cache_and_a_superseded_attempt_store_nothing(start, attempt, capsys):
    def fail(*arguments, **keywords):
        raise OSError("the store is away")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Location, "names", fail)
        patch.setattr(Location, "write", fail)
        start("a")
    assert capsys.readouterr().out.count("the store is away") == 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compile_cache, "MAX_BYTES", 10)
        start("a", "b")
    assert capsys.readouterr().out.count("further kernels are not stored") == 1
    Attempt(attempt.run_folder, 2).create(attempt.spec)
    start("a")
    assert not files(attempt)


def test_gc_deletes_the_cache_of_a_finished_run_only(store, toy):
    stopped, finished = train(store, toy, stop_after=2), train(store, toy)
    for run in (stopped, finished):
        (run.compiled / f"{'a' * 16}/0-{'b' * 64}.zip").write(b"kernels")
    assert f"compile cache of {finished.id}" in cli("gc").out
    assert stopped.compiled.sizes() and not finished.compiled.sizes()
