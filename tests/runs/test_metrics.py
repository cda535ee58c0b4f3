"""Reading the logged metrics of a run in bounded memory."""

import json
import random
import tracemalloc
from contextlib import redirect_stdout

import pytest
from helpers import train

from runner.cli import runs as commands
from runner.report.curves import series_of
from runner.runs import journal
from runner.runs.journal import Journal
from runner.runs.metrics import START_MARK
from runner.runs.run import Run
from runner.storage import Location


def random_history(run, rng, is_script):
    """Write the journals of attempts that keep going back to earlier steps, and return the records that remain."""
    remaining, step = {}, 0
    for number in range(1, 4):
        folder = run.folder / f"attempts/{number}"
        (folder / "attempt.json").write_json({"format": 1} | ({"code": {}} if is_script else {}))
        for _ in range(rng.randrange(3)):
            writer, step = Journal(folder / "metrics", ".jsonl"), max(0, step - rng.choice([0, 1, 5, 40]))
            remaining = {logged: record for logged, record in remaining.items() if logged <= step}
            writer.append(json.dumps({START_MARK: step}))
            for _ in range(rng.randrange(60)):
                step += rng.randrange(3)
                line = {"step": step, rng.choice(["loss", "loss", "eval/loss"]): rng.random()}
                if is_script or "loss" in line or step in remaining:
                    remaining[step] = remaining.get(step, {}) | line
                writer.append(json.dumps(line))
                if rng.random() < 0.1:
                    writer.flush()
            writer.flush()
    return list(remaining.values())


@pytest.mark.parametrize("chunk_bytes", [17, 150, 1 << 20])
def test_every_way_of_reading_gives_the_records_that_no_later_start_discarded(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(journal, "PART_BYTES", 25)
    monkeypatch.setattr(journal, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr("os.fsync", lambda _: None)
    for seed in range(8):
        run, rng = Run(Location.of(tmp_path / str(seed))), random.Random(seed)
        expected, steps = random_history(run, rng, is_script=seed % 2), set(rng.sample(range(80), 8))
        log = run.metric_log()
        assert json.dumps(list(log)) == json.dumps(expected) == json.dumps(list(log.backward())[::-1])
        assert list(log.backward(steps))[::-1] == [record for record in expected if record["step"] in steps]
        assert list(log.up_to(20)) == [record for record in expected if record["step"] <= 20]


def test_all_passes_over_a_live_run_see_the_same_records(tmp_path):
    run = Run(Location.of(tmp_path))
    (run.folder / "attempts/1/attempt.json").write_json({"format": 1})
    (writer := Journal(run.latest().folder / "metrics", ".jsonl")).append('{"step": 11, "loss": 1}')
    writer.flush()
    first = list(log := run.metric_log())
    writer.append(json.dumps({START_MARK: 4}))
    writer.flush()
    assert list(log) == first == [{"step": 11, "loss": 1}] and not run.metrics()


def test_no_command_holds_a_long_runs_metrics_in_memory(store, toy, tmp_path, monkeypatch):
    run = train(store, toy, "data.held_out=0.2", "eval.every=4", "checkpoint.best=loss")
    # Earlier releases wrote all the metrics that a fork inherits as one part.
    lines = (json.dumps({"step": step, "loss": 1 / step}) + "\n" for step in range(11, 4000))
    (run.latest().folder / "metrics/00000099.jsonl").write("".join(lines).encode())
    monkeypatch.setattr(journal, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(journal, "PART_BYTES", 4096)
    tracemalloc.start()
    try:
        with (tmp_path / "out").open("w") as out, redirect_stdout(out):
            commands.status(run.id)
            commands.metrics(run.id)
        series_of([run.metric_log()])
        Journal(Location.of(tmp_path / "fork"), ".jsonl").extend(map(json.dumps, run.metric_log().up_to(4000)))
        streaming = tracemalloc.get_traced_memory()[1]
        assert len(run.metrics()) == 3999 and streaming < tracemalloc.get_traced_memory()[1] / 3
    finally:
        tracemalloc.stop()
