"""Helpers that run commands and training inside the test process, and that read back what a run stored."""

import atexit
import contextlib
import csv
import gc
import io
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from ranks import run_ranks, stopping_after

from runner.agent import rendezvous
from runner.agent.node import Node
from runner.agent.supervisor import Supervisor
from runner.cli import app, starting
from runner.cli.follow import report_outcome
from runner.errors import Exit, RunnerError, UserError
from runner.launch.submit import amended, plan_launch, plan_resume
from runner.manifest.resolve import resolve
from runner.processes import StopFlag
from runner.runs.attempt import Health
from runner.runs.journal import LogReader
from runner.runs.scratch import Outcome, Scratch
from runner.storage import Location

ROOT = Path(__file__).parents[2]
STAGE1, STAGE2 = ROOT / "manifests/tts_stage1.toml", ROOT / "manifests/tts_stage2.toml"
HUNYUAN_BASE, HUNYUAN = ROOT / "manifests/hunyuan_i2v_base.toml", ROOT / "manifests/hunyuan_i2v_lora.toml"
PYRAMID, MULTIVIEW = ROOT / "manifests/pyramid_flow.toml", ROOT / "manifests/multiview_video.toml"
TOKENIZER, NEXT_SCALE = ROOT / "manifests/next_scale_tokenizer.toml", ROOT / "manifests/next_scale_t2i.toml"
DEMO, INPUTS = ROOT / "runner/demo/speech", ROOT / "tests/inputs"
RUNNER = [sys.executable, "-m", "runner"]
SPAWNED = []
"""The processes that `spawn` has started in the current test."""

TOY = """
[model]
type = "toy"
[objective]
type = "toy"
[data]
uri = "numbers"
[train]
steps = 10
global_batch = 12
micro_batch = 3
[optimizer]
lr = 0.01
[ema]
decay = 0.9
[checkpoint]
every = 4
[log]
every = 1
"""

PYRAMID_ON_IMAGES = ("model.reads=image", "model.pixel_frames=1", "unset=objective.temporal")
THREE_STEPS = ("train.steps=3", "train.global_batch=4", "train.micro_batch=4", "schedule.warmup_steps=0")
THREE_STEPS += ("log.every=1",)
SHORT = (*THREE_STEPS, "sample.count=1", "sample.steps=2", "data.held_out=0.02")


def unavailable(reason):
    """Skip a test whose prerequisite is missing. In CI, fail it instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextlib.contextmanager
def hub_required():
    """Treat a download that fails inside the block as a missing prerequisite."""
    try:
        yield
    except UserError as error:
        unavailable(str(error))


def options(flag, settings):
    return [part for setting in settings for part in (flag, setting)]


@dataclass
class Result:
    code: int
    out: str
    err: str


def cli(*arguments):
    """Run a command in this process. Any exception that a user would see as a traceback fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["runner", *map(str, arguments)]),
        mock.patch.dict(os.environ),
        mock.patch.object(StopFlag, "listen", lambda self: self),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        app.main()
    # With gc.freeze at exit, Triton would report its own objects as leaks when pytest ends.
    atexit.unregister(gc.freeze)
    return Result(ended.value.code or 0, out.getvalue(), err.getvalue())


def tasks_in_this_process():
    """Return a context manager under which `run_task` starts no process."""

    def run_worker(command, input, **_):
        from runner.train import tasks

        with (
            mock.patch.multiple(tasks, die_with_parent=mock.DEFAULT, set_process_defaults=mock.DEFAULT),
            mock.patch.object(sys, "stdin", io.StringIO(input.decode())),
            contextlib.redirect_stdout(sys.stderr),
        ):
            tasks.main(command[-1])

    return mock.patch("runner.launch.tasks.subprocess", SimpleNamespace(run=run_worker))


def cli_with_workers(*arguments):
    """Like `cli`, for commands that train or load weights: their workers run in this process too."""

    def start(submission, detach):
        starting._prepare(submission, detach)
        run = supervise(submission)
        print(*LogReader(run.latest()).new_lines(), sep="\n")
        return report_outcome(run)

    with mock.patch("runner.cli.training.start", start), tasks_in_this_process():
        return cli(*arguments)


def output_of(*arguments):
    """Run a command with `cli_with_workers`, assert that it succeeds, and return its standard output."""
    result = cli_with_workers(*arguments)
    assert result.code == 0, result.err
    return result.out


def scored(run, *arguments):
    """Return the scores that `runner eval` gives a run."""
    return json.loads(output_of("eval", run.folder, *arguments, "--json"))


def status_of(run):
    """Return what `runner status` says. Unlike `run.status()`, that asks the run's launcher too."""
    return json.loads(cli("status", run.folder, "--json").out)


def check_error(manifest, *settings):
    """Assert that `runner check` rejects the manifest with these settings, and return its message."""
    result = cli("check", manifest, *options("--set", settings))
    assert result.code == Exit.BAD_INPUT, result.out + result.err
    return result.err


def check_data(manifest, uri, *settings):
    """Run `runner check --data` with the last stage's model on other data."""
    return cli_with_workers(
        "check", manifest, "--data", *options("--set-all", (f"data.uri={uri}",)), *options("--set", settings)
    )


def advised(message, verb):
    """Return the arguments of the last `runner VERB` command that a message tells the user to run."""
    return shlex.split(re.findall(rf": runner ({verb} .*)", message)[-1])


def files_in(folder):
    """Return the contents of all files under a folder, by relative path."""
    folder = Path(str(folder))
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shell(*command, **keywords):
    """Run a program, assert that it succeeds, and return its standard output."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def spawn(*arguments, **keywords):
    """Start a command as a user would, in its own process group. It is killed when the test ends."""
    command = [*RUNNER, *map(str, arguments)]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    SPAWNED.append(process := subprocess.Popen(command, start_new_session=True, **output, **keywords))
    return process


def finish(process, code=0, timeout=420):
    """Wait for a spawned command, check its exit code, and return its output."""
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


def until(condition, timeout=120):
    """Poll `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def all_gone(processes):
    def gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return until(lambda: all(map(gone, processes)), timeout=10)


def reaches(run, step, timeout=120):
    until(lambda: run.last_written("progress").get("step", -1) >= step, timeout)


def trains_after_resumes(run, resumes, timeout=120):
    """Wait until the workers have resumed this many times, and have then logged two steps."""

    def trains():
        lines = [line for attempt in run.attempts() for line in LogReader(attempt).new_lines()]
        parts = "\n".join(lines).split("Resuming from step")
        return len(parts) > resumes and parts[-1].count("\nstep ") >= 2

    until(trains, timeout)


def supervise(submission, stop_after=None, around=nullcontext):
    """Run a real attempt without torchrun, which takes seconds to start. A single rank runs in this process."""

    def work(attempt, stop, say, meeting, abort):
        outcome, output = run_attempt(attempt, stop, stop_after, around)
        say(output)
        return outcome

    attempt = submission.open_attempt(None)
    with mock.patch.object(rendezvous, "run_workers", work), mock.patch.dict(os.environ, submission.secrets):
        Supervisor(attempt, StopFlag(), Node()).supervise()
    return submission.run


def run_attempt(attempt, stop, stop_after, around):
    parallel = attempt.spec.manifest.parallel
    if parallel.world_size > 1 or parallel.needs_process_group:
        return run_ranks(attempt, stop_after, around)
    with around():
        return _in_this_process(attempt, stop, stop_after)


def _in_this_process(attempt, stop, stop_after):
    import torch

    from runner.distributed.world import World
    from runner.train.session import Session

    output = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(output), stopping_after(stop_after):
        try:
            outcome = Outcome(0, Session(attempt, Scratch(Path(folder)), World(torch.device("cpu"))).train(stop), 0)
        except RunnerError as error:
            outcome = Outcome(0, error.exit_code, 0, str(error))
    return outcome, output.getvalue()


def train(store, manifest, *sets, set_all=(), run_id=None, stop_after=None, expect=None, around=nullcontext):
    with tasks_in_this_process():
        run = supervise(plan_launch(resolve(manifest, sets, set_all), store, run_id), stop_after, around)
    return _expect(run, expect, stop_after)


def resume(run, *sets, allow_change=False, step=None, stop_after=None, expect=None, around=nullcontext):
    submission = plan_resume(run, amended(run, sets), allow_change=allow_change, step=step)
    return _expect(supervise(submission, stop_after, around), expect, stop_after)


def _expect(run, code, stop_after):
    default = Exit.FINISHED if stop_after is None else Exit.STOPPED
    assert run.latest().health().exit_code == (default if code is None else code), log_of(run)
    return run


def log_of(run):
    result = cli("logs", run.folder.uri)
    assert result.code == 0, result.err
    return result.out


def tensors(run, part="weights", step=None):
    """Return all tensors of one part of a checkpoint, unsharded."""
    from runner.checkpoint.shard_files import CheckpointReader
    from runner.hub.weights import read_tensors

    stored = CheckpointReader(run.checkpoint(step), part)
    return read_tensors(stored, stored.meta_tensors)


def pixels_of(file):
    """Return a video as [frames, 3, height, width], or an image as [3, height, width]."""
    from runner.media.images import as_tensor, read_image
    from runner.media.video import read_video

    place = Location.of(str(file))
    return (
        read_video(place, 999).frames if place.name.endswith((".mp4", ".mov")) else as_tensor(read_image(place))
    ).float()


def meta_model(manifest):
    """Return the manifest's main network on the meta device."""
    import torch

    from runner.distributed.sequence import SequenceGroup
    from runner.models.meta_model import MetaModel
    from runner.models.precision import PrecisionPolicy

    with torch.device("meta"):
        return MetaModel(manifest, "model", PrecisionPolicy("bf16", False, torch.device("cpu")), SequenceGroup())


def results(run):
    """Return what an exact resume must reproduce: the last checkpoint, and all metrics except the timings."""
    from runner.train.meter import TIMED

    files = sorted((entry["part"], entry["sha256"]) for entry in run.checkpoint().files.values())
    return files, [{k: v for k, v in record.items() if k not in TIMED} for record in run.metrics()]


def replays_exactly(run, step, around=nullcontext):
    """Roll a finished run back to this checkpoint, as if it had crashed, and assert that the resume is exact."""
    uninterrupted = results(run)
    run.checkpoint().folder.remove()
    (run.latest().folder / "progress.json").remove()
    run.latest().report(Health("stopped"))
    assert f"Resuming from step {step}." in log_of(resume(run, around=around)) and results(run) == uninterrupted


def assert_equal_up_to_rounding(run, reference):
    """Compare the losses, gradient norms and last held-out loss of two float32 runs."""
    assert column(run, "loss") == pytest.approx(column(reference, "loss"), abs=1e-4)
    assert column(run, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=1e-3)
    assert run.metrics()[-1]["eval/loss"] == pytest.approx(reference.metrics()[-1]["eval/loss"], abs=1e-4)


@contextlib.contextmanager
def rows_read():
    """Collect the numbers of the rows that training in this process reads, in order."""
    from runner.data.order import Order

    found, rows = [], Order.rows
    with mock.patch.object(Order, "rows", lambda *arguments: found.extend(own := rows(*arguments)) or own):
        yield found


def column(run, key):
    """Return one metric's value in every logged record."""
    return [record[key] for record in run.metrics()]


def write_numbers(folder):
    """Write the 41 rows that `TOY` reads."""
    (folder / "numbers").mkdir()
    (folder / "numbers/metadata.csv").write_text("x\n" + "".join(f"{n / 10 - 2}\n" for n in range(41)))


def few_clips(folder, count=12):
    """Write a small copy of the demo speech data."""
    with (DEMO / "metadata.csv").open() as table:
        rows = list(csv.reader(table))
    rows = [rows[0], *rows[1 :: 360 // count][:count]]
    (folder / "clips").mkdir(parents=True)
    for name, *_ in rows[1:]:
        (folder / name).write_bytes((DEMO / name).read_bytes())
    (folder / "metadata.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    return folder
