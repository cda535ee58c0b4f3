"""Measures the commands that read the run store, with many runs and with a long run.

One short TTS run is trained. The stores are filled with copies of it, whose settings and metrics are rewritten.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import racing
from benchmarks.long_run import TINY_TTS
from benchmarks.racing import RUNNER, TTS
from benchmarks.rows import peak_rss
from benchmarks.s3_server import Relay, minio
from runner.launch.overview import summarize
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import COMMIT, step_folder
from runner.runs.journal import Journal
from runner.runs.store import Store
from runner.storage import Location

FEW_RUNS, MANY_RUNS, REMOTE_RUNS = 200, 2000, 20
SHORT_STEPS, LONG_STEPS = 20, 1_000_000
_SETTINGS = (
    *TINY_TTS,
    *(f"train.steps={SHORT_STEPS}", "log.every=1", "checkpoint.every=5", "checkpoint.best=loss", "eval.every=10"),
    *("schedule.warmup_steps=0", "sample.count=2", "sample.steps=2"),
)


def _train(store: object, run_id: str) -> None:
    racing.seconds_to_end([*RUNNER, "launch", TTS, "--runs", store, "--run-id", run_id, *racing.options(_SETTINGS)])


def _replace_json(file: Path, **entries: object) -> None:
    Location.of(file).write_json(json.loads(file.read_text()) | entries)


def write_sweep(original: Path, store: Path, count: int) -> None:
    """Fill a store with copies of a run, each with its own learning rate and seed."""
    record = json.loads((original / "attempts/1/attempt.json").read_text())
    for number in range(count):
        shutil.copytree(original, copy := store / f"sweep-{number:04d}", copy_function=os.link)
        record["spec"]["manifest"]["seed"] = number
        record["spec"]["manifest"]["optimizer"]["lr"] = 1e-5 * (number + 1)
        _replace_json(copy / "attempts/1/attempt.json", spec=record["spec"])


def write_long_run(original: Path, copy: Path, steps: int) -> None:
    """Copy a run as if it had logged this many steps. Its last checkpoint becomes that of the last step."""
    shutil.copytree(original, copy)
    attempt, rng = copy / "attempts/1", random.Random(0)
    first, *_, evaluated = Store(copy.parent).run(copy.name).metrics()
    shutil.rmtree(attempt / "metrics")
    journal = Journal(Location.of(attempt / "metrics"), ".jsonl")
    for step in range(1, steps + 1):
        noise, template = rng.uniform(0.5, 1.5), first if step % 1000 else evaluated
        record = {key: value * noise if isinstance(value, float) else value for key, value in template.items()}
        journal.append(json.dumps(record | {"step": step}))
        if step % 200 == 0:
            journal.flush()
    journal.flush()
    checkpoint = (copy / "checkpoints" / step_folder(SHORT_STEPS)).rename(copy / "checkpoints" / step_folder(steps))
    _replace_json(checkpoint / COMMIT, step=steps)
    _replace_json(attempt / "progress.json", step=steps, steps=steps, checkpoint=steps)
    spec = json.loads((attempt / "attempt.json").read_text())["spec"]
    spec["manifest"]["train"]["steps"] = steps
    _replace_json(attempt / "attempt.json", spec=spec)


def listing_time(folder: Path) -> Iterator[str]:
    """Compare the time of `ls --metric` for many runs with that for few."""
    _train(folder / "runs", "short")
    for count in (MANY_RUNS, FEW_RUNS):
        write_sweep(folder / "runs/short", folder / str(count), count)

    def seconds(count: int) -> float:
        return racing.seconds_to_end([*RUNNER, "ls", "--metric", "loss", "--runs", folder / str(count)])

    pairs = [(seconds(MANY_RUNS), seconds(FEW_RUNS)) for _ in range(3)]
    yield f"ls --metric for {MANY_RUNS} runs against {FEW_RUNS}: {racing.compared(pairs)}"


def listing_requests(folder: Path) -> Iterator[str]:
    """Count the requests that `ls` sends to MinIO, for runs in each state."""
    with minio(folder) as bucket, contextlib.closing(Relay()) as relay:
        _train(bucket / "runs", "short")
        original = bucket / "runs/short"
        files = {path: (original / path).read() for path in original.sizes()}
        status = json.loads(files["attempts/1/status.json"])
        status |= {"state": "running", "supervisor": status["supervisor"] | {"machine": "another"}}
        status["progress"] = json.loads(files["attempts/1/progress.json"])

        def requests(store: Location, *options: str) -> str:
            relay.requests.clear()
            command = [*RUNNER, "ls", "--runs", store.uri, *options]
            environment = os.environ | {"AWS_ENDPOINT_URL": relay.url}
            listed = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout
            (state,) = {row.split()[1] for row in listed.splitlines()[1:]}
            return f"{len(relay.requests) / REMOTE_RUNS:.2f} ({state})"

        for case in ("finished", "finished by an earlier release", "running", "lost"):
            store = bucket / case.replace(" ", "-")
            for run in (store / f"run-{number}" for number in range(REMOTE_RUNS)):
                for path, data in files.items():
                    if case == "finished" or path != "summary.json":
                        (run / path).write(data)
                if case in ("running", "lost"):
                    (run / "attempts/1/status.json").write_json(status | {"heartbeat": time.time()})
                if case == "running":
                    summarize(Attempt(run, 1))
            # The store's clock decides when a heartbeat is stale.
            time.sleep(65 if case == "lost" else 0)
            first, again, metric = requests(store), requests(store), requests(store, "--metric", "loss")
            yield f"Requests for each run, {case}: first ls {first}, second ls {again}, then ls --metric {metric}"


def peak_memory(command: racing.Command) -> tuple[float, float]:
    """Run a command. Return the sum of its processes' peak resident memory in MB, and the seconds that it took."""
    peaks, began = dict[int, int](), time.monotonic()
    process = psutil.Popen(list(map(str, command)), cwd=racing.ROOT, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            for member in (process, *process.children(recursive=True)):
                peaks[member.pid] = peak_rss(member.pid) or peaks.get(member.pid, 0)
        time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{command} exited with code {process.returncode}.")
    return sum(peaks.values()) / 1e6, time.monotonic() - began


def long_run_memory(folder: Path) -> Iterator[str]:
    """Compare the peak memory of each command for a long run with that for a short one."""
    _train(folder / "runs", "short")
    write_long_run(folder / "runs/short", folder / "runs/long", LONG_STEPS)

    def measured(verb: str, run_id: str, steps: int) -> tuple[float, float]:
        longer = f"--set=train.steps={steps + 5}"
        options = {
            "report": [f"--out={folder}/report.html"],
            "fork": [longer, f"--run-id={run_id}-fork"],
            "resume": [longer, "--allow-change"],
        }.get(verb, [])
        return peak_memory([*RUNNER, verb, run_id, "--runs", folder / "runs", *options])

    for verb in ("status", "metrics", "report", "fork", "resume"):
        (short, _), (long, seconds) = measured(verb, "short", SHORT_STEPS), measured(verb, "long", LONG_STEPS)
        yield f"{verb} of the long run: {long - short:+.0f} MB ({long:.0f} against {short:.0f}), in {seconds:.1f} s"
