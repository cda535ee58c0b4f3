"""The run store and the data on a real S3 server, MinIO, which the tests start on the loopback address."""

import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import (
    SHORT,
    STAGE2,
    cli,
    cli_with_workers,
    few_clips,
    finish,
    options,
    reaches,
    results,
    resume,
    spawn,
    train,
    until,
)
from layouts import LAYOUTS, read_samples, write

from runner.data.cache.features import PLACE
from runner.data.files import Files
from runner.data.prepared import IndexedData
from runner.errors import UserError
from runner.runs.store import Store


def test_of_simultaneous_creations_exactly_one_wins(bucket):
    barrier = threading.Barrier(8)

    def create(number):
        barrier.wait()
        return (bucket / "race.json").create_json(number)

    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(create, range(8)))
    assert won.count(True) == 1 and (bucket / "race.json").read_json() == won.index(True)


def test_a_small_download_is_one_request_and_a_large_one_is_split(bucket, monkeypatch):
    import s3fs

    call, sent = s3fs.S3FileSystem._call_s3, []

    async def recording(self, method, *arguments, **keywords):
        sent.append(keywords.get("Range", method))
        return await call(self, method, *arguments, **keywords)

    contents = {"empty": b"", "small": b"0123", "large": b"0123456789"}
    for name, data in contents.items():
        (bucket / name).write(data)
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", recording)
    monkeypatch.setattr(bucket.fs._target, "default_block_size", 4)
    assert [(bucket / name).read() for name in ("empty", "small")] == [b"", b"0123"] and sent == ["get_object"] * 2
    assert (bucket / "large").read() == contents["large"] and sent[-3:] == ["bytes=0-3", "bytes=4-7", "bytes=8-9"]
    with pytest.raises(FileNotFoundError):
        (bucket / "missing").read()


@pytest.mark.parametrize("megabytes", [32, pytest.param(101, id="multipart", marks=pytest.mark.full)])
def test_a_large_upload_is_not_copied_and_is_whole_after_a_retry(bucket, monkeypatch, megabytes):
    from aiobotocore.client import AioBaseClient

    call, lost = AioBaseClient._make_api_call, []

    async def losing_a_response(client, operation, parameters):
        response = await call(client, operation, parameters)
        if "Body" in parameters and not lost:
            lost.append(operation)
            raise TimeoutError
        return response

    monkeypatch.setattr(AioBaseClient, "_make_api_call", losing_a_response)
    data = np.random.default_rng(0).bytes(megabytes << 20)
    tracemalloc.start()
    try:
        (bucket / "large").write(data)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert lost and peak < len(data) / 4 and (bucket / "large").read() == data


@pytest.mark.full
def test_a_run_on_s3_equals_one_on_disk(bucket, store, tmp_path):
    data = few_clips(tmp_path / "data")
    for file in filter(lambda path: path.is_file(), data.rglob("*")):
        (bucket / f"data [1]/{file.relative_to(data)}").write(file.read_bytes())
    remote, last = Store(f"{bucket}/runs"), ["train.steps=60", "checkpoint.every=20", "checkpoint.keep=2"]
    settings = [
        *options("--set-all", [*SHORT, f"data.uri={bucket}/data [1]", "data.workers=1"]),
        *options("--set", last),
    ]

    process, run = spawn("launch", STAGE2, "--runs", remote.folder, "--run-id", "r", *settings), remote.run("r")
    reaches(run, 1)
    assert cli("stop", run.folder).code == 0
    finish(process, 75)
    assert f"{run.samples}/step-00000060" in finish(spawn("resume", run.folder))

    assert results(run) == results(train(store, STAGE2, *last, set_all=[*SHORT, f"data.uri={data}"]))
    assert run.checkpoints.folder.names() == ["step-00000040", "step-00000060"]
    assert cli("rm", "r", "--runs", remote.folder).code == 0
    assert [other.status()["name"] for other in remote.runs()] == ["tts-stage1"]


@pytest.mark.full
def test_the_same_speech_on_s3_trains_to_identical_losses_in_every_layout(bucket, store, real_speech, tmp_path):
    def run(uri, runs):
        settings = (*SHORT, "unset=init", "unset=sample", f"data.uri={uri}", "model.blocks=1", "data.held_out=0.1")
        found = results(train(runs, STAGE2, *settings))
        runs.cache.remove()
        return found

    samples, remote = read_samples(real_speech, every=47), Store(f"{bucket}/layouts")
    on_disk = run(tmp_path / "disk" / write("folder", samples, tmp_path / "disk"), store)
    for layout in LAYOUTS:
        name, folder = write(layout, samples, tmp_path / layout), bucket / f"é [{layout}]"
        for file in (tmp_path / layout).iterdir():
            (folder / file.name).write(file.read_bytes())
        if layout == "lmdb":
            with pytest.raises(UserError, match="copy"):
                run(folder, remote)
        else:
            assert run(folder / name, remote) == on_disk, layout


@pytest.mark.full
def test_rollback_fork_gc_and_out_work_in_a_bucket(bucket, store, toy, tmp_path):
    remote = Store(f"{bucket}/branches")
    run, there = train(remote, toy, run_id="r"), ("--runs", remote.folder)
    uninterrupted = results(run)
    assert cli_with_workers("fork", "r", "--step=4", "--run-id=f", *there).code == 0
    assert cli_with_workers("fork", run.folder, "--step=8", "--run-id=here").code == 0
    assert results(resume(run, step=4)) == results(remote.find("f")) == results(store.find("here")) == uninterrupted
    assert "rolled-back checkpoints" in cli("gc", *there).out and "rolled-back" not in run.folder.names()

    (out := bucket / "exports/weights").write(b"mine")
    for _ in range(2):
        assert cli_with_workers("export", "r", "--format=safetensors", "--out", out, *there).code == 0
    assert out.parent.names() == ["weights", "weights.bak"] and (out.parent / "weights.bak").read() == b"mine"
    assert cli("rm", "r", "f", *there).code == 0 and "cached features" in cli("gc", *there).out
    assert all(path.startswith("outputs/") for path in remote.cache.sizes())


def test_the_shards_of_later_steps_are_fetched_before_they_are_read(bucket, tmp_path):
    files, places = Files(tmp_path, room=1000), {"e": np.array([(0, 0, 0, 1), (1, 0, 0, 1)], PLACE)}
    feature_caches, index = {"e": SimpleNamespace(folder=bucket)}, SimpleNamespace(files=Files())
    for name in "xy":
        (bucket / f"{name}.bin").write(name.encode())
    samples = IndexedData(index, None, None, [], [], feature_caches, {"e": ["x", "y"]}, places, files)
    with samples.fetching_ahead(lambda: [1]):
        files.read_range(f"{bucket}/x.bin", 0, 1)
    until(lambda: len([*tmp_path.glob("*.shard")]) == 2, timeout=20)
    (bucket / "y.bin").remove()
    assert files.read_range(f"{bucket}/y.bin", 0, 1) == b"y"


def test_remote_shards_are_fetched_once_and_evicted_when_the_local_cache_is_full(bucket, tmp_path, monkeypatch):
    for name in "abc":
        (bucket / name).write(name.encode() * 100)
    fetched, get_file = [], bucket.fs.get_file
    monkeypatch.setattr(bucket.fs, "get_file", lambda uri, to: fetched.append(uri[-1]) or get_file(uri, to))
    for files in (Files(), Files(tmp_path, room=250)):
        for name in "ababcab":
            assert files.read_range((bucket / name).uri, 97, 2) == name.encode() * 2
            # Eviction goes by file times, whose clock is coarse.
            time.sleep(0.01)
    assert "".join(fetched) == "abcab" and len([*tmp_path.glob("*.shard")]) == 2


def test_a_new_pod_gets_hub_downloads_from_the_stores_mirror(bucket, tmp_path, monkeypatch):
    import torch
    import transformers
    from huggingface_hub import constants

    from runner.hub.revisions import PretrainedFolder

    commit, config = "a" * 40, transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1, num_heads=1)
    snapshot = tmp_path / f"first/models--some--model/snapshots/{commit}"
    (original := transformers.T5EncoderModel(config)).save_pretrained(snapshot / "encoder")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("RUNNER_HUB_MIRROR", f"{bucket}/hub")

    def load_in_pod(name):
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / name))
        return PretrainedFolder("some/model", commit, "encoder").load_model(
            transformers.T5EncoderModel, torch.device("cpu")
        )

    load_in_pod("first")
    torch.testing.assert_close(load_in_pod("second").state_dict(), original.state_dict())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "third"))
    assert PretrainedFolder("some/model", commit, "encoder").json()["d_model"] == 8
    assert not list((tmp_path / "third").rglob("*.safetensors"))
    monkeypatch.delenv("RUNNER_HUB_MIRROR")
    with pytest.raises(UserError, match="cannot be loaded"):
        load_in_pod("fourth")
