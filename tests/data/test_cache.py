"""The feature cache, `runner prepare` and resuming on changed data, tested on real photographs and videos."""

import os
import shutil
from pathlib import Path

import gallery
import pytest
from gallery_runs import events, new_weights, write_gallery
from helpers import cli, column, log_of, results, resume, train
from PIL import Image

from runner.data.cache import features
from runner.errors import UserError
from runner.manifest.resolve import resolve
from runner.train import tasks


@pytest.fixture
def manifest(tmp_path, real_data):
    return write_gallery(tmp_path, real_data)


def test_exactly_what_changed_is_encoded_again(store, manifest, tmp_path):
    def encoded(*settings):
        return [event for event in events(lambda: train(store, manifest, *settings)) if event[1] != "weights"]

    first, images = encoded(), tmp_path / "images"
    assert len(first) == 12 + 12 + 1 and ("text", "") in first
    assert events(lambda: train(store, manifest, "seed=1")) == []

    cat, table = images / "cat_0.jpg", images / "metadata.csv"
    before, data = cat.stat(), bytearray(cat.read_bytes())
    data[-20] ^= 1
    cat.write_bytes(data)
    os.utime(cat, ns=(before.st_atime_ns, before.st_mtime_ns))
    Image.new("RGB", (40, 40), "red").save(images / "new.png")
    old = next(text for role, text in first if role == "text" and "astronaut" in text)
    table.write_text(table.read_text().replace(old, "edited") + "new.png,added\n")
    assert encoded() == [("image", "cat_0.jpg"), ("image", "new.png"), ("text", "added"), ("text", "edited")]

    new_weights(tmp_path / "text.safetensors", 1)
    assert [role for role, _ in encoded()] == ["text"] * 14
    assert [role for role, _ in encoded("data.buckets.sizes=[[16, 16]]")] == ["image"] * 13

    warm = train(store, manifest)
    store.cache.remove()
    assert results(train(store, manifest)) == results(warm)


def test_a_resume_on_changed_data_or_weights_stops_and_names_the_change(store, manifest, tmp_path):
    run, images = train(store, manifest, stop_after=2), tmp_path / "images"
    shutil.copy(images / "grass_0.jpg", images / "coffee_0.jpg")
    lines = (images / "metadata.csv").read_text().splitlines()
    lines[1:3] = ["astronaut_0.jpg,other words", "more.jpg,more"]
    (images / "metadata.csv").write_text("\n".join(lines))
    (images / "cat_0.jpg").rename(images / "more.jpg")
    result = cli("resume", run.id)
    changes = ("coffee_0.jpg has a different image", "astronaut_0.jpg has a different text", "more.jpg was added")
    assert result.code == 2 and all(change in result.err for change in (*changes, "cat_0.jpg was removed"))
    resume(run, allow_change=True, stop_after=4)
    new_weights(tmp_path / "vae.safetensors", 1)
    assert "vae.safetensors has changed" in resume(run, expect=2).status()["message"]


@pytest.mark.parametrize(
    "pattern", ["features/*/*.bin", "features/*/*.npy", "features/*/var*", "plans/*", "digests/*/*"]
)
def test_a_corrupt_cache_changes_no_result(store, manifest, pattern):
    first = train(store, manifest)
    corrupted = [*Path(store.cache.uri).glob(pattern)]
    for file in corrupted:
        data = bytearray(file.read_bytes())
        data[-min(30, len(data))] ^= 0xFF
        file.write_bytes(data)
    assert corrupted and results(train(store, manifest)) == results(train(store, manifest)) == results(first)
    assert events(lambda: train(store, manifest)) == []


def test_prepare_continues_after_an_interruption_and_leaves_a_launch_nothing_to_do(store, manifest, monkeypatch):
    def prepare():
        return tasks.prepare(resolve(manifest).dump(), store.cache.uri, 1)

    def killed(self, write=features.FeatureCache.flush):
        if len(gallery.EVENTS) > 14:
            raise KeyboardInterrupt
        write(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(features, "SEGMENT_ROWS", 5)
        patch.setattr(features.FeatureCache, "flush", killed)
        events(prepare)
    assert len([name for role, name in events(prepare) if role == "image" and name != "weights"]) == 12 - 5
    assert {"Bucket 32x32: 9 rows", "Bucket 48x16: 3 rows"} < set(prepare()[0])
    assert events(lambda: train(store, manifest)) == []


@pytest.mark.full
def test_the_command_prepares_in_parallel(store, manifest):
    result = cli("prepare", manifest, "--processes", "2")
    assert result.code == 0 and "12 rows for training" in result.out
    assert len([*Path(store.cache.uri).glob("features/*/*.bin")]) == 4 and events(lambda: train(store, manifest)) == []


def test_ranks_share_the_encoding_skip_the_same_rows_and_match_one_process(store, manifest, tmp_path):
    (tmp_path / "images/rocket_0.jpg").write_bytes(b"no image")
    (tmp_path / "images/retina_0.jpg").unlink()
    with pytest.raises(UserError, match=r"retina_0\.jpg does not exist"):
        train(store, manifest)
    settings = ("data.held_out=0.4", "eval.every=3", "data.order.type=window")
    message = train(store, manifest, *settings, "data.max_unreadable=1", expect=2).status()["message"]
    assert "rocket_0.jpg: is not an image" in message and "retina_0.jpg" in message
    single = train(store, manifest, *settings, "data.max_unreadable=2")
    store.cache.remove()
    run = train(store, manifest, *settings, "data.max_unreadable=2", "parallel.processes_per_node=3", "data.workers=1")
    assert "Left out 2 unreadable rows" in log_of(run) and column(run, "loss") == pytest.approx(column(single, "loss"))
    assert run.metrics()[-1]["eval/loss"] == pytest.approx(single.metrics()[-1]["eval/loss"])


def test_videos_are_bucketed_by_frames_and_check_counts_them(store, manifest, real_data):
    settings = ("model.media=video", f"data.uri={real_data / 'video'}", "data.buckets.frames=[5, 9, 17]")
    (lines,) = tasks.prepare(resolve(manifest, settings).dump(), None, 1)
    assert not store.folder.exists() and any(line.startswith("Frames: ") for line in lines)
    buckets = [int(line.split()[-2]) for line in lines if line.startswith("Bucket ") and " frames" in line]
    assert sum(buckets) == len([*(real_data / "video").glob("*.mp4")])
    losses = column(train(store, manifest, *settings, "train.steps=30"), "loss")
    assert sum(losses[-5:]) < sum(losses[:5])


@pytest.mark.full
def test_a_helper_process_makes_the_same_plan_for_many_rows(store, manifest, monkeypatch):
    usual = train(store, manifest)
    store.cache.remove()
    monkeypatch.setattr("runner.train.data._MOST_ROWS_IN_A_RANK", 5)
    gallery.EVENTS.clear()
    assert results(train(store, manifest)) == results(usual) and ("text", "") not in gallery.EVENTS
