"""`rm` and `gc` delete what they are asked to, and nothing that a run needs."""

import contextlib
import json
import os
import pty
import subprocess
import threading
from unittest import mock

import pytest
from helpers import RUNNER, cli, cli_with_workers, files_in, log_of, results, resume, train, until

from runner.launch.submit import plan_launch
from runner.manifest.resolve import resolve


def pending(store, manifest, run_id, *sets):
    """Create a run that has been submitted, but whose job has not started."""
    run = store.run(run_id)
    run.start_after(None, plan_launch(resolve(manifest, sets), store, run_id).spec)
    return run


def ids(store):
    return [run.id for run in store.runs()]


def test_an_id_that_once_existed_is_never_a_prefix(store, toy):
    for name in ("exp1", "exp10"):
        train(store, toy, "train.steps=1", run_id=name)
    assert cli("rm", "exp1").code == 0
    store.cache.remove()
    again = cli("rm", "exp1")
    assert again.code == 2 and "removed" in again.err and ids(store) == ["exp10"]
    assert cli("status", "exp1").code == 2 and cli("status", "exp").code == 0
    assert train(store, toy, "train.steps=1", run_id="exp1").folder == store.find("exp1").folder


@pytest.mark.parametrize(("typed", "left"), [("n", ["exp10"]), ("y", [])])
def test_at_a_terminal_a_prefix_asks_first(store, toy, typed, left):
    train(store, toy, "train.steps=1", run_id="exp10")
    ours, theirs = pty.openpty()
    with open(ours, "w") as keyboard, open(theirs) as terminal:
        print(typed, file=keyboard, flush=True)
        done = subprocess.run([*RUNNER, "rm", "exp"], stdin=terminal, capture_output=True, text=True, timeout=60)
    assert "exp10. Remove that run?" in done.stdout and ids(store) == left and bool(done.returncode) == bool(left)


def test_of_several_runs_all_or_none_are_removed(store, toy):
    for name in "abc":
        train(store, toy, "train.steps=1", run_id=name)
    pending(store, toy, "live")
    assert [cli("rm", "a", other).code for other in ("typo", "live")] == [2, 2] and len(ids(store)) == 4
    assert cli("rm", "a", "c", "a").out == "Removed a.\nRemoved c.\n" and ids(store) == ["b", "live"]


@pytest.mark.parametrize("source", ["parent", "toy.toml"])
def test_a_parent_stays_while_an_unstarted_run_needs_it(store, toy, tmp_path, source):
    train(store, toy, run_id="parent")
    (later := tmp_path / "later.toml").write_text(f'extends = "toy.toml"\ninit.from = "{source}"')
    pending(store, later, "child")
    refused = cli("rm", "parent")
    assert refused.code == 2 and "parent of child" in refused.err
    assert cli("rm", "parent", "--force").code == 0


def test_a_parent_can_be_removed_once_its_child_has_a_checkpoint(store, toy):
    train(store, toy, run_id="parent")
    child = train(store, toy, "init.from=parent", stop_after=2)
    assert cli("rm", "parent").code == 0 and resume(child).status()["step"] == 10


def test_ls_shows_sizes(store, toy):
    size = sum(map(len, files_in(train(store, toy).folder).values()))
    assert json.loads(cli("ls", "--json").out)[0]["size"] == size and f"{size / 1024:.1f} KiB" in cli("ls").out


@pytest.fixture
def other_data(tmp_path):
    (tmp_path / "other.csv").write_text("x\n" + "".join(f"{n / 7}\n" for n in range(100, 130)))
    return f"data.uri={tmp_path}/other.csv"


@contextlib.contextmanager
def nothing_is_encoded():
    with mock.patch("toy.Number.encode", side_effect=AssertionError("a needed feature was freed")):
        yield


def test_gc_frees_what_only_removed_runs_needed(store, toy, other_data):
    uninterrupted, kept = results(train(store, toy)), train(store, toy, stop_after=4)
    needed = files_in(store.cache)
    gone = train(store, toy, other_data)
    everything = files_in(store.folder)
    assert cli("gc").out == "Freed 0 B.\n" and files_in(store.folder) == everything

    cli("rm", gone.id)
    (store.cache / "notes.txt").write(b"mine")
    before, dry = files_in(store.folder), cli("gc", "--dry-run")
    assert "cached features" in dry.out and files_in(store.folder) == before
    assert cli("gc").out == dry.out.replace("Would free", "Freed")
    assert files_in(store.cache) == needed | {"notes.txt": b"mine"}
    assert results(resume(kept, around=nothing_is_encoded)) == uninterrupted

    cli("rm", *ids(store))
    assert cli("gc").code == 0 and [*files_in(store.cache)] == ["notes.txt"]


def test_gc_frees_leftovers_and_rolled_back_checkpoints_and_leaves_the_users_files(store, toy):
    run = resume(train(store, toy), step=4)
    unfinished = run.checkpoints.at(12)
    unfinished.write(run.latest(), "weights", ".safetensors", b"half")
    for name in ("notes.txt", "checkpoints/step-00000011/mine.bin"):
        (run.folder / name).write(b"mine")
    before, output = files_in(run.folder), cli("gc").out
    freed = {path.split("/attempt")[0] for path in before.keys() - files_in(run.folder).keys()}
    assert freed == {"rolled-back", "checkpoints/step-00000012"} and not unfinished.folder.exists()
    assert "rolled-back checkpoints" in output and "unfinished files" in output


def test_gc_after_every_write_of_a_live_run_deletes_none_of_its_files(store, toy, other_data):
    from runner.runs.garbage import collect
    from runner.storage import Location

    # The new run finds cache entries that no run needs, which the first gc is allowed to delete.
    uninterrupted = results(first := train(store, toy))
    first.remove()
    write, busy, freed = Location.write, threading.Lock(), []

    def write_then_collect(*arguments, **keywords):
        write(*arguments, **keywords)
        if "/leases/" not in arguments[0].uri and busy.acquire(blocking=False):
            freed.append(collect(store, dry_run=False).items)
            busy.release()

    for _ in ("with a full cache", "with none"):
        with mock.patch.object(Location, "write", write_then_collect):
            run = train(store, toy)
        assert results(run) == uninterrupted and "rebuil" not in log_of(run)
        run.remove()
        store.cache.remove()
    assert len(freed) > 30 and not any(freed)


def test_gc_and_prepare_wait_for_each_other(store, toy):
    from runner.runs import leases

    assert cli_with_workers("prepare", toy).code == 0
    prepared, entered = files_in(store.cache), threading.Event()
    with leases.using(store.cache):
        assert "another command is preparing data" in cli("gc").out
    assert files_in(store.cache) == prepared

    def use():
        with leases.using(store.cache):
            entered.set()

    with leases.collecting(store.cache):
        threading.Thread(target=use).start()
        until(lambda: len((store.cache / "leases").names()) == 2)
        assert not entered.wait(0.1)
    assert entered.wait(30)


def test_gc_keeps_the_cache_for_a_run_that_does_not_say_what_it_needs(store, toy):
    """This covers a run from an earlier release, and a run that cannot be read."""
    run = train(store, toy)
    (run.latest().folder / "cache.json").remove()
    before = files_in(store.cache)
    assert "no record of its cache entries" in cli("gc").out and files_in(store.cache) == before
    os.truncate((run.latest().folder / "attempt.json").uri, 9)
    assert "cannot be read" in cli("gc").out and files_in(store.cache) == before


def test_gc_frees_only_the_hub_downloads_that_no_run_names(store, toy):
    train(store, toy, "launch.env.NOTE=owner/needed")
    for name in ("needed", "other"):
        (store.cache / f"hub/models--owner--{name}/blobs/1").write(b"weights")
    assert "hub downloads (1 file)" in cli("gc").out and (store.cache / "hub").names() == ["models--owner--needed"]
