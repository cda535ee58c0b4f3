"""The run store: ownership, checkpoints, resume and stages, on the toy recipe and in this process."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import cli, column, log_of, results, resume, tensors, train, until

from runner.checkpoint import shard_files
from runner.errors import Exit, UserError
from runner.launch.submit import plan_resume
from runner.manifest.resolve import amend, resolve
from runner.runs import journal
from runner.runs.attempt import Health, Superseded
from runner.runs.checkpoints import Checkpoint
from runner.runs.run import RunIsLive
from runner.storage import Location
from runner.train import tasks


def files_of(run, step, pattern):
    return sorted(
        Path(run.checkpoints.at(step).folder.uri).glob(pattern if pattern == "commit.json" else f"attempt*-{pattern}")
    )


def alter(file):
    data = bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)


def edit_status(attempt, **changes):
    attempt.write("status", attempt.read("status") | changes)


def test_a_run_records_its_spec_packages_and_data(store, toy):
    run = train(store, toy)
    status = json.loads(cli("status", run.id, "--json").out)
    assert (status["state"], status["step"], status["data"]["rows"]) == ("finished", 10, 41)
    assert torch.__version__.startswith(status["packages"]["torch"]) and status["choices"]["compute"] == "fp32"
    assert run.latest().spec == resolve(toy)
    assert [json.loads(line)["step"] for line in cli("metrics", run.id).out.splitlines()] == list(range(1, 11))
    assert cli("ls").out.splitlines()[1].split()[:3] == [run.id, "finished", "10/10"]
    assert "step 10/10  loss" in cli("logs", run.id, "-f").out
    assert cli("wait", run.id).code == cli("stop", run.id).code == cli("resume", run.id).code == 0
    assert len(run.attempts()) == 1


def test_a_run_is_found_by_id_prefix_or_uri(store, toy, tmp_path):
    for run_id in ("abc", "abc-2", "xyz"):
        train(store, toy, run_id=run_id)
    assert [store.find(name).id for name in ("abc", "abc-", "x", f"{store.folder}/xyz/")] == [
        "abc",
        "abc-2",
        "xyz",
        "xyz",
    ]
    assert "abc, abc-2" in cli("status", "ab").err
    assert 'Did you mean "xyz"' in cli("status", "xyyz").err
    assert cli("status", "xyz", "--runs", tmp_path).code == cli("--runs", tmp_path, "status", "xyz").code == 2


@pytest.mark.parametrize("run_id", ["../out", "a/b", "", ".cache", "taken", "mine"])
def test_an_invalid_or_taken_run_id_is_refused(store, toy, run_id):
    train(store, toy, run_id="taken")
    (store.folder / "mine/thesis.txt").write(b"work")
    assert cli("launch", toy, "--run-id", run_id).code == 2
    assert store.folder.names() == [".cache", ".ids", "mine", "taken"]


def test_rm_deletes_only_its_own_run(store, toy, tmp_path):
    train(store, toy, run_id="a"), train(store, toy, run_id="ab")
    assert cli("rm", tmp_path / "numbers").code == cli("rm", "..").code == 2
    assert cli("rm", "a").code == 0
    assert store.folder.names() == [".cache", ".ids", "ab"] and (tmp_path / "numbers/metadata.csv").exists()


def test_of_simultaneous_starts_exactly_one_wins(store, toy):
    run = train(store, toy, stop_after=2)
    previous, barrier = run.latest(), threading.Barrier(8)

    def start(_):
        barrier.wait()
        try:
            return run.start_after(previous, previous.spec)
        except RunIsLive:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert [attempt.number for attempt in pool.map(start, range(8)) if attempt] == [2]


def test_a_live_run_refuses_resume_and_rm_until_its_heartbeat_is_stale(store, toy):
    run = train(store, toy, stop_after=2)
    run.latest().report(Health("running"))
    edit_status(run.latest(), supervisor={"machine": "elsewhere", "pid": 1, "started": 0})
    for command in ("resume", "rm"):
        result = cli(command, run.id)
        assert result.code == 2 and "is running" in result.err
    # The heartbeat is fresh by the store's clock, whatever the writer's clock says.
    edit_status(run.latest(), heartbeat=time.time() - 3600)
    assert run.status()["state"] == "running"
    edit_status(run.latest(), heartbeat=time.time() + 3600)
    os.utime((run.latest().folder / "status.json").uri, (time.time() - 62,) * 2)
    assert run.status()["state"] == "lost" and cli("wait", run.id).code == 1
    assert resume(run).status()["attempt"] == 2


def test_a_superseded_attempt_can_neither_commit_nor_prune(store, toy):
    run = train(store, toy, stop_after=5)
    old = run.latest()

    checkpoint = run.checkpoints.at(10)
    files = [checkpoint.write(old, "weights", "-0-0.safetensors", b"stale")]
    resume(run, "checkpoint.keep=9")
    files.append(checkpoint.write(old, "state", ".json", b"stale"))

    with pytest.raises(Superseded):
        checkpoint.commit(old, dict(files))
    with pytest.raises(Superseded):
        run.checkpoints.prune(old, 10, keep=1, corrupt=())
    assert run.status()["checkpoints"] == [4, 5, 8, 10]
    assert results(run) == results(train(store, toy))


@pytest.mark.parametrize(
    ("pattern", "corrupt"),
    [
        ("weights*", alter),
        ("index*", alter),
        ("optimizer-0-3*", lambda file: file.write_bytes(file.read_bytes()[:-9])),
        ("ema*", Path.unlink),
        ("state*", alter),
        ("commit.json", lambda file: file.write_text("{")),
        ("commit.json", Path.unlink),
    ],
)
def test_resume_names_a_corrupt_file_and_falls_back(store, toy, pattern, corrupt):
    run = train(store, toy, stop_after=6)
    (file,) = files_of(run, 6, pattern)
    corrupt(file)
    log = log_of(resume(run))
    assert file.name in log and "Resuming from step 4" in log
    assert results(run) == results(train(store, toy))


def test_resume_fails_if_every_checkpoint_is_corrupt(store, toy):
    run = train(store, toy, stop_after=3)
    alter(*files_of(run, 3, "weights*"))
    assert "no valid checkpoint" in resume(run, expect=Exit.BAD_INPUT).status()["message"]
    shutil.rmtree(run.checkpoints.folder.uri)
    result = cli("resume", run.id)
    assert result.code == 2 and "no valid checkpoint" in result.err


def test_a_failed_save_fails_the_run_and_prunes_nothing(store, toy, monkeypatch):
    write = Location.write

    def disk_fills(self, data, **options):
        if "/attempt1-optimizer" in self.uri and self.parent.name >= "step-00000008":
            raise OSError(28, "No space left on device")
        write(self, data, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Location, "write", disk_fills)
        run = train(store, toy, "checkpoint.keep=1", expect=Exit.FAILED)
    assert run.status()["checkpoints"] == [4] and "No space left" in run.status()["message"]
    assert results(resume(run)) == results(train(store, toy))
    assert run.checkpoints.folder.names() == ["step-00000010"]


def test_training_continues_while_a_checkpoint_is_written_and_does_not_alter_it(store, toy, monkeypatch):
    reference, write = train(store, toy), Checkpoint.write

    def late_write(self, owner, *arguments):
        if self.step == 4:
            until(lambda: owner.read("progress")["step"] == 8, timeout=20)
        return write(self, owner, *arguments)

    monkeypatch.setattr(Checkpoint, "write", late_write)
    monkeypatch.setattr(shard_files, "FILE_BYTES", 40)
    run = train(store, toy)
    assert len(files_of(run, 4, "weights*")) > 1
    for part in ("weights", "ema", "optimizer"):
        torch.testing.assert_close(tensors(run, part, 4), tensors(reference, part, 4), atol=0, rtol=0)


def test_a_newer_format_is_refused(store, toy):
    run = train(store, toy)
    run.latest().write("attempt", run.latest().record | {"format": 99})
    assert "Upgrade runner" in cli("status", run.id).err
    assert cli("ls").code == 0


def test_a_journal_is_read_once_across_parts_and_writers(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "PART_BYTES", 20)
    folder = Location.of(tmp_path)
    reader, seen = journal.JournalReader(folder), []
    for start in (0, 25):
        writer = journal.Journal(folder, ".log")
        for number in range(start, start + 25):
            writer.append(f"é {number}")
            writer.flush()
            seen += reader.new_lines() if number % 3 == 1 else []
    assert seen == [f"é {number}" for number in range(50)] and len(folder.names()) > 5


def test_what_may_change_on_resume(store, toy):
    run = train(store, toy, "schedule.type=cosine", stop_after=5)
    for setting in ("optimizer.lr=1", "train.global_batch=6", "seed=1", "train.steps=8"):
        result = cli("resume", run.id, "--set", setting)
        assert result.code == 2 and "--allow-change" in result.err and setting.partition("=")[0] in result.err
    for setting in ("model.width=4", "unset=ema", "optimizer.type=sgd"):
        result = cli("resume", run.id, "--set", setting, "--allow-change")
        assert result.code == 2 and "init.from" in result.err
    assert "at step 5 already" in cli("resume", run.id, "--set", "train.steps=3", "--allow-change").err
    assert len(run.attempts()) == 1

    notes = plan_resume(run, amend(run.latest().spec, ["train.steps=20", "train.micro_batch=6"])).notes
    assert "the learning rate at step 5 goes from 0.005 to 0.00854" in " ".join(notes)
    resume(run, "optimizer.lr=1", "schedule.type=constant", allow_change=True)
    assert column(run, "lr")[5:] == [1] * 5


def test_a_finished_run_can_be_lengthened_without_its_manifest(store, toy):
    long, short = train(store, toy, "train.steps=15"), train(store, toy)
    toy.unlink()
    assert results(resume(short, "train.steps=15")) == results(long)


def test_resume_notices_changed_data(store, toy, tmp_path):
    run = train(store, toy, stop_after=2)
    with (tmp_path / "numbers/metadata.csv").open("a") as table:
        table.write("3\n")
    result = cli("resume", run.id)
    assert result.code == 2 and "41 rows became 42" in result.err
    assert resume(run, allow_change=True).status()["data"]["rows"] == 42


@pytest.fixture
def second(toy):
    path = toy.with_name("second.toml")
    path.write_text('extends = "toy.toml"\n[init]\nfrom = "toy.toml"\n[optimizer]\nlr = 0\n[train]\nsteps = 1')
    return path


def parent_of(run):
    return Location.of(run.status()["parent"]["run"]).name


def test_a_stage_is_reused_only_with_the_same_settings_and_data(store, toy, second, tmp_path):
    first = train(store, toy)
    shutil.copytree(tmp_path / "numbers", tmp_path / "copy")
    for operational in ((), ("log.every=5", "train.micro_batch=6"), (f"data.uri={tmp_path / 'copy'}",)):
        assert parent_of(train(store, second, set_all=operational)) == first.id
    assert len(first.attempts()) == 1

    other_seed = parent_of(train(store, second, set_all=["seed=1"]))
    (tmp_path / "numbers/metadata.csv").write_text("x\n1\n2\n")
    assert len({first.id, other_seed, parent_of(train(store, second))}) == 3


def test_an_unfinished_stage_is_resumed_and_a_changed_one_is_not_reused(store, toy, second):
    run = train(store, second, stop_after=5)
    (stage,) = [other for other in store.runs() if other.id != run.id]
    assert (stage.status()["state"], stage.status()["step"], run.status()["step"]) == ("stopped", 5, 0)
    assert parent_of(resume(run)) == stage.id and "Resuming from step 5" in log_of(stage)

    resume(stage, "train.steps=12")
    assert parent_of(train(store, second)) == f"{stage.id}-2"


def test_a_live_stage_is_awaited(store, toy, second):
    stage = train(store, toy)
    stage.latest().report(Health("running"))

    def finish_it():
        until(lambda: any(run.status()["earlier_stage"] == stage.id for run in store.runs()))
        stage.latest().report(Health("finished", exit_code=0))

    with ThreadPoolExecutor() as pool:
        finishing = pool.submit(finish_it)
        run = train(store, second)
        finishing.result()
    assert parent_of(run) == stage.id and len(stage.attempts()) == 1 and "Waiting for" in log_of(run)


def test_a_failed_stage_fails_the_run_with_its_cause(store, second):
    run = train(store, second, set_all=["objective.nonfinite_steps=[1, 2]", "train.max_nonfinite=2"], expect=1)
    assert "earlier stage" in run.status()["message"] and "not finite" in run.status()["message"]


@pytest.mark.parametrize(("choice", "weights"), [("both", "weights"), ("live", "weights"), ("ema", "ema")])
def test_init_takes_weights_and_starts_at_step_0(store, toy, second, choice, weights):
    first = train(store, toy)
    run = train(store, second, f"init.from={first.id}", f"init.weights={choice}")
    torch.testing.assert_close(tensors(run), tensors(first, weights), atol=0, rtol=0)
    initial_ema = tensors(first, "weights" if choice == "live" else "ema")
    torch.testing.assert_close(tensors(run, "ema"), {k: v.lerp(tensors(run)[k], 0.9) for k, v in initial_ema.items()})
    assert tensors(run, "optimizer")["model/head.bias/step"] == 1


def test_init_from_an_export_and_resume_without_the_parent(store, toy, second, tmp_path):
    first, file = train(store, toy), tmp_path / "w.safetensors"
    tasks.export(first.folder.uri, 8, "safetensors", "live", str(file))
    run = train(store, second, f"init.from={file}")
    torch.testing.assert_close(tensors(run), tensors(first, step=8), atol=0, rtol=0)
    file.unlink()
    assert resume(run, "train.steps=2").status()["step"] == 2


def test_init_refuses_weights_that_do_not_fit(store, toy, second, tmp_path):
    first = train(store, toy)
    log = log_of(train(store, second, f"init.from={first.id}", "model.width=4", expect=Exit.BAD_INPUT))
    assert "head.weight is [1, 8] in the weights and [1, 4] in the model" in log

    from safetensors.torch import save_file

    save_file({"late": torch.ones(1), "stray": torch.ones(1)}, tmp_path / "w.safetensors")
    source = f"init.from={tmp_path / 'w.safetensors'}"
    log = log_of(train(store, second, source, expect=Exit.BAD_INPUT))
    assert "head.bias is missing" in log and "stray is not in the model" in log
    assert (
        tensors(train(store, second, source, 'init.allow_missing=["*"]', 'init.allow_unused=["stray"]'))["model/late"]
        == 1
    )
    with pytest.raises(UserError, match="There is no run"):
        train(store, second, "init.from=nothing")
