"""Trackers, throughput, the profiler and the report."""

import gzip
import io
import json
import threading
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import soundfile
from helpers import ROOT, SHORT, STAGE1, cli, column, few_clips, log_of, results, resume, train, until
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy import Regression

from runner.errors import Exit, RunnerError
from runner.report import charts, curves, page
from runner.trackers import relay
from runner.trackers.tensorboard import TensorBoard
from runner.train import meter
from runner.train.callbacks import Callbacks


def crashed_and_resumed(store, toy, *settings, **keywords):
    """Crash a run at step 7 and resume it from step 4, so that steps 5 and 6 are logged twice."""
    # In this process only a RunnerError fails the run. Any other exception would fail the test.
    with mock.patch("toy.ZeroDivisionError", RunnerError, create=True):
        run = train(store, toy, "objective.crash_step=7", *settings, expect=Exit.FAILED, **keywords)
    return resume(run, "unset=objective.crash_step")


@pytest.fixture
def local_trackers(tmp_path, monkeypatch):
    """Make Weights & Biases and MLflow write to `tmp_path`."""
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")


def test_tensorboard_has_each_step_once_after_a_crash(store, toy):
    run = crashed_and_resumed(store, toy)
    events = EventAccumulator(f"{run.folder}/tensorboard").Reload()
    assert set(events.Tags()["scalars"]) == run.metrics()[0].keys() - {"step"}
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 11))
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(column(run, "loss"))


def test_mlflow_gets_one_run_for_all_attempts(store, toy, local_trackers):
    run = resume(train(store, toy, 'log.trackers=["mlflow"]', "log.project=my voices", stop_after=4))
    from mlflow import MlflowClient

    (mlflow_run,) = (client := MlflowClient()).search_runs([client.get_experiment_by_name("my voices").experiment_id])
    assert (mlflow_run.info.run_name, mlflow_run.info.status, mlflow_run.data.params["optimizer.lr"]) == (
        run.id,
        "FINISHED",
        "0.01",
    )
    history = sorted(
        (metric.step, metric.value) for metric in client.get_metric_history(mlflow_run.info.run_id, "loss")
    )
    assert history == list(enumerate(column(run, "loss"), 1))


def test_wandb_gets_one_id_for_all_attempts(store, toy, tmp_path, local_trackers):
    run = resume(train(store, toy, 'log.trackers=["wandb"]', stop_after=4))
    import wandb

    wandb.teardown()
    files = [*tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert len({file.name for file in files}) == 1 and "tracker" not in log_of(run)
    stored = b"".join(file.read_bytes() for file in files)
    assert all(repr(loss).encode() in stored for loss in column(run, "loss"))


TEXT = "<b>to be</b>\n    or not"


@pytest.fixture
def one_sample_of_each_kind():
    """Give the toy recipe, which has no sampler, one that generates a text, an image, an audio clip and a video."""
    from runner.plugin import GeneratedOutput
    from runner.train.sampling import SampleRequest

    png, wav = io.BytesIO(), io.BytesIO()
    Image.new("RGB", (4, 4), "red").save(png, "PNG")
    soundfile.write(wav, [0.0] * 80, 8000, format="WAV")
    video = next((ROOT / "runner/demo").rglob("*.mp4")).read_bytes()
    contents = {".txt": TEXT.encode(), ".png": png.getvalue(), ".wav": wav.getvalue(), ".mp4": video}
    sampler = mock.Mock(generate=lambda network, prompt, seed: GeneratedOutput(prompt, contents[prompt]))
    requests = [SampleRequest(number, prompt, 0, sampler) for number, prompt in enumerate(contents)]
    build = Callbacks.__init__

    def with_samples(callbacks, *, manifest, **others):
        manifest = manifest.model_copy(update={"sample": SimpleNamespace(every=5, at_steps=[], weights="live")})
        build(callbacks, **others | {"manifest": manifest, "sample_requests": requests})

    with mock.patch.object(Callbacks, "__init__", with_samples):
        yield contents


def test_every_tracker_gets_the_samples_and_a_report_shows_text(
    store, toy, tmp_path, local_trackers, one_sample_of_each_kind
):
    run = resume(train(store, toy, 'log.trackers=["tensorboard", "wandb", "mlflow"]', stop_after=7))
    import wandb

    wandb.teardown()
    assert "tracker" not in log_of(run)
    events = EventAccumulator(f"{run.folder}/tensorboard").Reload()
    images, videos, audio = events.Images("samples/1"), events.Images("samples/3"), events.Audio("samples/2")
    assert [[event.step for event in kind] for kind in (events.Tensors("samples/0"), images, videos, audio)] == [
        [5, 10]
    ] * 4
    assert images[0].encoded_image_string == one_sample_of_each_kind[".png"]
    assert Image.open(io.BytesIO(videos[0].encoded_image_string)).n_frames > 1
    assert {file.suffix for file in tmp_path.glob("wandb/*/files/media/**/*.*")} == {".html", ".png", ".wav", ".mp4"}
    assert [file.read_text() for file in tmp_path.glob("mlruns/**/samples/*/0.txt")] == [TEXT] * 2

    cli("report", run.id, "--out", tmp_path / "r.html")
    assert Page(tmp_path / "r.html").texts.count(TEXT) == 2


def test_a_failing_tracker_catches_up(store, toy, monkeypatch):
    failures, log, close = [ConnectionError("away")] * 2, TensorBoard.log, relay.Relay.close

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        log(*arguments)

    def close_after_the_outage(*arguments):
        until(lambda: not failures)
        close(*arguments)

    monkeypatch.setattr(relay, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(TensorBoard, "log", flaky)
    monkeypatch.setattr(relay.Relay, "close", close_after_the_outage)
    run = train(store, toy)
    assert "The tracker tensorboard failed" in log_of(run)
    assert len(EventAccumulator(f"{run.folder}/tensorboard").Reload().Scalars("loss")) == 10


def test_a_hanging_tracker_is_abandoned(store, toy, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(relay, "CLOSING_SECONDS", 0.2)
    monkeypatch.setattr(TensorBoard, "log", lambda *_: released.wait())
    try:
        assert "is not responding" in log_of(train(store, toy))
    finally:
        released.set()


def test_a_tracker_that_is_unknown_or_not_in_the_image_is_refused(store, toy):
    assert 'Did you mean "wandb"' in cli("check", toy, "--set", 'log.trackers=["wandbb"]').err
    result = cli("launch", toy, "--on", "compose", "--dry-run", "--set", 'log.trackers=["mlflow"]')
    assert result.code == 2 and 'Add "mlflow-skinny" to launch.packages' in result.err


@pytest.fixture
def fake_clock(monkeypatch):
    """Give the meter a clock on which each of a step's 4 micro-batches takes 3 s to load and 1 s to compute."""
    elapsed = []

    def taking(seconds, method):
        return lambda *arguments: elapsed.append(seconds) or method(*arguments)

    monkeypatch.setattr(meter, "time", SimpleNamespace(monotonic=lambda: sum(elapsed)))
    monkeypatch.setattr(Regression, "prepare", taking(3, Regression.prepare))
    monkeypatch.setattr(Regression, "loss", taking(1, Regression.loss))


def test_throughput_mfu_and_the_profiler_are_correct_and_do_not_change_results(store, toy, fake_clock):
    plain = train(store, toy, "model.dropout=0.5")
    settings = ("model.dropout=0.5", "resources.peak_tflops=1e-9", "log.profile=[6, 7]")
    run = resume(train(store, toy, *settings, stop_after=5))
    assert results(run) == results(plain) and "mfu" not in plain.metrics()[0]
    last = run.metrics()[-1]
    assert (last["samples"], last["tokens"]) == (120, 240) and last["steps_per_second"] == 1 / 16
    assert last["tokens_per_second"] == pytest.approx(24 * last["steps_per_second"]) and last["data_wait"] == 3 / 4
    # Two matmuls of 8 multiply-adds each, times 3 for forward and backward, against a peak of 1,000 FLOP/s.
    assert last["mfu"] == pytest.approx(3 * 32 * last["samples_per_second"] / 1000)
    trace = json.loads(gzip.decompress((run.folder / "profiles/steps-6-7.json.gz").read()))
    assert sum(event["name"] == "aten::tanh" for event in trace["traceEvents"]) == 2 * 4


def test_evaluation_time_does_not_count_against_throughput(store, toy, fake_clock):
    run = train(store, toy, "data.held_out=0.2", "eval.every=2")
    assert sum("eval/loss" in record for record in run.metrics()) == 5
    assert column(run, "steps_per_second") == [1 / 16] * 10 and column(run, "data_wait") == [3 / 4] * 10


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_a_report_overlays_runs_and_says_why_attempts_ended(store, toy, tmp_path):
    first = crashed_and_resumed(store, toy, "name=<b>&amp;", run_id="first")
    train(store, toy, "optimizer.lr=0.5", "objective.nonfinite_steps=[2]", run_id="second", stop_after=3)
    assert cli("report", "first", "sec", first.folder, "--out", tmp_path / "r.html").code == 0
    found = Page(tmp_path / "r.html")
    at = found.texts.index("optimizer.lr")
    assert found.texts[at + 1 : at + 3] == ["0.01", "0.5"] and "<b>&amp;, toy" in found.texts
    assert {"the toy broke", "stopped at step 3 of 10", "skipped_steps", "Throughput"} <= set(found.texts)
    assert [len(a["points"].split()) for tag, a in found.tags if tag == "polyline"][:2] == [10, 2]
    assert cli("report", "first", "--out", tmp_path).code == 2


def test_a_report_embeds_its_samples_and_escapes_captions(store, tmp_path, monkeypatch):
    caption = '<img src=x onerror="a()">{{ 7 }}'
    settings = (f"data.uri={few_clips(tmp_path / 'data')}", "data.held_out=0.2", f"sample.prompts=['{caption}']")
    run = train(store, STAGE1, *SHORT, *settings, "sample.every=1")
    monkeypatch.setattr(page, "MAX_SAMPLE_BYTES", 2.5 * Path(f"{run.samples}/step-00000003/0.wav").stat().st_size)
    cli("report", run.id, "--out", tmp_path / "r.html")
    found = Page(tmp_path / "r.html")
    sources = [a["src"][:26] for _, a in found.tags if "src" in a or "href" in a]
    assert sources == ["data:audio/wav;base64,UklG"] * 2 and found.texts.count(caption) == 2
    assert not {"script", "img"} & {tag for tag, _ in found.tags}
    assert [text for text in found.texts if "weights" in text and text.startswith("step")] == [
        "step 3, ema weights",
        "step 2, ema weights",
    ]
    assert any("1 sets" in text for text in found.texts)


@pytest.mark.parametrize("values", [[0.0], [5.0, 5.0], [1e-9, 1e9], [-3.0, 1e-12], [1.0] * 9999 + [7.0] + [1.0] * 9999])
def test_any_curve_fits_its_chart_and_keeps_its_spike(values):
    records = [{"step": step, "loss": value} for step, value in enumerate(values, 1)]
    chart = charts.chart("loss", curves.series_of([records])["loss"])
    heights = {y for _, y in chart.lines[0]}
    assert (
        len(chart.lines[0]) <= curves.MAX_POINTS
        and len(heights) == len(set(values))
        and chart.y_ticks
        and chart.x_ticks
    )
    assert all(charts.TOP <= y <= charts.HEIGHT - charts.BOTTOM for y in heights)
