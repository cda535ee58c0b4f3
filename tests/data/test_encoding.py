"""Batched encoding, encoding only the rows that `data.take` selects, and encoding during training without the cache."""

import re

import published
import pytest
import torch
from gallery_runs import events, write_gallery
from helpers import (
    HUNYUAN_BASE,
    MULTIVIEW,
    PYRAMID,
    PYRAMID_ON_IMAGES,
    SHORT,
    STAGE1,
    STAGE2,
    THREE_STEPS,
    check_data,
    column,
    few_clips,
    log_of,
    replays_exactly,
    results,
    resume,
    rows_read,
    train,
)
from layouts import files, indexed, saved
from PIL import Image
from short_runs import LAST_STAGE, RECIPES

from runner.data import encoding
from runner.errors import Unreadable
from runner.manifest.resolve import resolve
from runner.plugin import BatchEncoder, LoadedRow, SampleShape
from runner.storage import Location

CPU = torch.device("cpu")


@pytest.fixture
def manifest(tmp_path, real_data):
    return write_gallery(tmp_path, real_data)


def encoded(role, work):
    return [name for event_role, name in events(work) if event_role == role and name not in ("", "weights")]


def test_take_and_filters_apply_before_encoding(store, manifest):
    for settings in (("data.take=0.25",), ('data.filters.cat={column="text", matches="cat"}',)):
        store.cache.remove()
        with rows_read() as rows:
            images = encoded("image", lambda settings=settings: train(store, manifest, *settings))
        assert len(images) == len(set(rows)) <= 3


def published_model(name, folder):
    """Return a manifest, and settings for tiny instances of the libraries' real model classes."""
    if name == "multiview":
        return MULTIVIEW, published.multiview(folder)[1]
    if name == "hunyuan":
        return HUNYUAN_BASE, published.hunyuan(folder)[1]
    return PYRAMID, [*published.pyramid(folder, name), "data.buckets.sizes=[[64, 64]]"]


@pytest.mark.parametrize("name", ["hunyuan", "flux", "sd3", "multiview"])
def test_an_entry_does_not_depend_on_the_other_rows_of_its_batch(tmp_path, cache, name):
    file, settings = published_model(name, tmp_path)
    spec = resolve(file, settings).manifest
    _, index = indexed(spec.data.uri, spec.model.columns(), cache)
    captions = ("red", "a red disc moves to the left and then to the right", "a disc", "red")
    rows = [{**index[7 * number], "text": text} for number, text in enumerate(captions)]
    encoders = spec.model.data_module(spec.data, {}, CPU).encoders.values()
    batched = [encoder for encoder in encoders if encoding.is_batched(encoder)]
    assert len(batched) >= 2
    for encoder in batched:
        encoder.batch_size = len(rows)
        together = encoding.encode_loaded(encoder, [encoding.load(encoder, row) for row in rows])
        for row, (features, sample_shape) in zip(rows, together, strict=True):
            among_copies = encoding.encode_loaded(encoder, [encoding.load(encoder, row)] * len(rows))[0]
            torch.testing.assert_close(features, among_copies[0], atol=2e-5, rtol=1e-4)
            # A batch of one takes other convolution kernels, whose rounding the group norms magnify on flat images.
            alone = encoding.encode_row(encoder, row)
            torch.testing.assert_close(features, alone[0], atol=5e-4, rtol=1e-3)
            assert sample_shape == alone[1]


class Doubling(BatchEncoder):
    reads, identity, batch_size = ("x",), None, 8

    def __init__(self, fits=8):
        self.batches, self._fits = [], fits

    def load(self, row):
        return LoadedRow(row["x"])

    def encode_batch(self, batch):
        if len(batch) > self._fits:
            raise torch.OutOfMemoryError
        if any(value < 0 for value, _ in batch):
            raise Unreadable("is negative")
        self.batches.append(len(batch))
        return [({"y": 2 * value}, SampleShape()) for value, _ in batch]


def test_a_batch_is_split_around_a_bad_row_and_until_it_fits(capsys):
    def doubled(encoder, values):
        outputs = encoding.encode_loaded(encoder, [LoadedRow(value) for value in values])
        return [str(result) if isinstance(result, Unreadable) else result[0]["y"] for result in outputs]

    assert doubled(roomy := Doubling(), range(10)) == [*range(0, 20, 2)] and roomy.batches == [8, 2]
    assert doubled(Doubling(), [1, 2, -3, 4, 5]) == [2, 4, "is negative", 8, 10]
    assert doubled(tight := Doubling(fits=3), range(8)) == [*range(0, 16, 2)] and tight.batch_size == 2
    assert "ran out of memory. Continuing with batches of 2" in capsys.readouterr().out


def test_a_subclass_that_overrides_encode_is_not_bypassed():
    subclass = type("Own", (Doubling,), {"encode": lambda self, row: ({}, SampleShape())})
    assert encoding.is_batched(Doubling()) and not encoding.is_batched(subclass())


def test_loader_processes_build_the_same_cache(store, tmp_path):
    settings = (*SHORT, f"data.uri={few_clips(tmp_path / 'data', 40)}", "unset=sample")
    plain = train(store, STAGE1, *settings)
    store.cache.remove()
    assert results(train(store, STAGE1, *settings, "data.workers=2")) == results(plain)


def recipe(name, folder):
    """Return the manifest, the settings for its last stage, and the settings for all stages."""
    if name == "tts":
        return STAGE2, (), (*SHORT, f"data.uri={few_clips(folder / 'data')}", "model.blocks=1")
    file, settings = RECIPES[name]
    return file, LAST_STAGE.get(name, ()), settings


@pytest.mark.parametrize("name", ["tts", *RECIPES])
def test_without_the_cache_a_recipe_trains_the_same_and_resumes_exactly(store, tmp_path, name):
    file, last, every = recipe(name, tmp_path)
    last = (*last, "train.steps=3", "checkpoint.every=2", "eval.every=3")
    cached, uncached = (train(store, file, *last, f"data.cache={c}", set_all=every) for c in ("true", "false"))
    assert "These encoders run during training" in log_of(uncached)
    assert column(uncached, "loss") == pytest.approx(column(cached, "loss"), rel=1e-4)
    replays_exactly(uncached, 2)


def test_row_by_row_encoders_run_uncached_and_each_can_be_chosen(store, manifest):
    cached = train(store, manifest)
    store.cache.remove()
    runs = []
    texts = encoded("text", lambda: runs.append(train(store, manifest, 'data.cache=["vae"]')))
    assert len(texts) == 6 * 4 and encoded("image", lambda: train(store, manifest, 'data.cache=["vae"]')) == []
    assert results(runs[0]) == results(train(store, manifest, "data.cache=false")) == results(cached)
    message = train(store, manifest, 'data.cache=["vea"]', expect=2).status()["message"]
    assert 'no encoder "vea"' in message and "vae" in message


@pytest.fixture
def images(tmp_path):
    """Settings for 40 captioned images, of which 07.png is corrupt."""
    tree = {f"{n:02}.png": saved(Image.new("RGB", (32, 32), (6 * n, 0, 0)).save, "PNG") for n in range(40)}
    tree |= {"07.png": b"no image", "metadata.csv": "file_name,text\n" + "".join(f"{name},red\n" for name in tree)}
    settings = (*PYRAMID_ON_IMAGES, *THREE_STEPS, "unset=sample", "data.cache=false")
    return (*settings, f"data.uri={files(tmp_path / 'images', tree)}")


def test_a_start_without_the_cache_reads_only_the_files_that_it_trains_on(store, images, monkeypatch):

    opened = []
    for method in ("read", "open"):
        real = getattr(Location, method)
        monkeypatch.setattr(
            Location, method, lambda file, *a, real=real, **k: opened.append(file.name) or real(file, *a, **k)
        )
    with rows_read() as rows:
        run = train(store, PYRAMID, *images, "data.checksums=false", "data.max_unreadable=1", "data.take=0.5")
    read = {name for name in opened if name.endswith(".png")}
    assert {f"{row:02}.png" for row in rows} <= read and len(read) <= 3 * 4 + 1 and "by name and size" in log_of(run)


def test_a_corrupt_file_found_in_training_is_named_and_its_replacement_is_the_same_on_any_layout(store, images):
    settings = (*images, "train.steps=10", "train.global_batch=8", "checkpoint.every=5")
    stopped = train(store, PYRAMID, *settings, expect=2)
    message = stopped.status()["message"]
    assert "07.png: is not an image" in message and "data.max_unreadable = 0" in message
    resume(stopped, "data.max_unreadable=1", allow_change=True)
    plain = train(store, PYRAMID, *settings, "data.max_unreadable=1")
    assert "Left out 07.png: is not an image" in log_of(plain) and column(stopped, "loss") == column(plain, "loss")
    assert results(train(store, PYRAMID, *settings, "data.max_unreadable=1", "data.workers=2")) == results(plain)
    two = train(store, PYRAMID, *settings, "data.max_unreadable=1", "parallel.processes_per_node=2")
    assert column(two, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)


def test_the_estimated_cache_size_is_close_to_the_real_one():
    def kilobytes(cached):
        output = check_data(STAGE1, "demo://speech", f"data.cache={cached}").out
        number, unit = re.search(r"(?:takes|would take about) ([\d.]+) ([kM])B", output).groups()
        return float(number) * (1000 if unit == "M" else 1)

    assert kilobytes("false") == pytest.approx(kilobytes("true"), rel=0.1)
