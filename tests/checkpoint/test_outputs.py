"""`--out` never destroys a file, and `export` writes any dtype without holding the whole model in memory."""

import errno
import os
import stat
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers import RUNNER, SHORT, STAGE1, cli_with_workers, few_clips, files_in, tensors, train
from safetensors.torch import load, load_file

COMMANDS = {"report": ("report",), "export": ("export", "--format", "safetensors")}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture(params=COMMANDS)
def write(request, store, toy):
    run = train(store, toy, "train.steps=1")
    return lambda path: cli_with_workers(*COMMANDS[request.param], run.id, "--out", path)


def test_a_file_of_the_users_is_kept_as_a_backup_and_our_own_is_overwritten(write, out):
    (file := out / "metadata.csv").write_text("first")
    result = write(file)
    assert result.code == 0 and f"kept as {file}.bak" in result.err
    ours = file.read_bytes()
    assert write(file).err == "" and files_in(out).keys() == {"metadata.csv", "metadata.csv.bak"}
    file.write_bytes(ours + b"edited")
    write(file)
    assert [(out / f"metadata.csv.{end}").read_bytes() for end in ("bak", "bak2")] == [b"first", ours + b"edited"]

    (out / "empty").touch()
    assert write(out / "empty").err == "" and len(files_in(out)) == 4


def test_links_pipes_and_devices_are_written_through(write, out):
    (out / "link").symlink_to("target")
    assert write(out / "link").code == 0 and (out / "link").is_symlink() and (out / "target").stat().st_size

    os.mkfifo(pipe := out / "pipe")
    # Held open, so that the reader sees its end only once the command has ended.
    with ThreadPoolExecutor() as pool, open(pipe, "r+b", buffering=0) as _:
        reader = pipe.open("rb")
        read = pool.submit(reader.read)
        assert write(pipe).code == 0
    reader.close()
    assert stat.S_ISFIFO(pipe.stat().st_mode) and len(read.result()) == (out / "target").stat().st_size
    assert sorted(path.name for path in out.iterdir()) == ["link", "pipe", "target"]


@pytest.mark.full
def test_an_export_goes_to_standard_output_whole(store, toy):
    run = train(store, toy)
    command = [*RUNNER, *COMMANDS["export"], run.id, "--weights=live", "--out=/proc/self/fd/1"]
    piped = load(subprocess.run(command, capture_output=True, check=True).stdout)
    assert torch.equal(piped["head.weight"], tensors(run)["model/head.weight"])


def test_samples_back_up_the_files_that_they_replace_and_say_which_weights_made_them(store, tmp_path):
    data = few_clips(tmp_path / "data")
    run = train(store, STAGE1, *SHORT, f"data.uri={data}", "data.held_out=0.2")
    (data / "clips/0.wav").write_bytes(b"a recording")
    before = files_in(data / "clips")
    for _ in range(2):
        assert cli_with_workers("sample", run.id, "--prompt", "one", "--out", data / "clips").code == 0
    after = files_in(data / "clips")
    assert after.pop("0.wav").startswith(b"RIFF") and after == {"0.wav.bak": before.pop("0.wav"), **before}
    (entry,) = (run.samples / "step-00000003/index.json").read_json()
    assert (entry["weights"], entry["step"]) == ("ema", 3)


def test_a_full_disk_in_an_export_is_a_failure_and_leaves_the_old_file(store, toy, out):
    run = train(store, toy)
    (out / "old").write_text("mine")
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        result = cli_with_workers(*COMMANDS["export"], run.id, "--out", out / "old")
    assert result.code == 1 and "No space left" in result.err and files_in(out) == {"old": b"mine"}


def test_an_export_has_the_dtype_asked_for_and_one_batch_in_memory(store, toy, out, monkeypatch):
    from runner.hub import serialization

    run, read_tensors, held = train(store, toy), serialization.read_tensors, weakref.WeakSet()

    def counted(*arguments):
        assert len(held) <= 1
        held.update((found := read_tensors(*arguments)).values())
        return found

    monkeypatch.setattr(serialization, "BATCH_BYTES", 1)
    monkeypatch.setattr(serialization, "read_tensors", mock.Mock(side_effect=counted))
    for name, dtype in {"bf16": torch.bfloat16, "float16": torch.float16, "fp32": torch.float32}.items():
        assert cli_with_workers(*COMMANDS["export"], run.id, "--dtype", name, "--out", out / name).code == 0
        expected = {key.removeprefix("model/"): tensor.to(dtype) for key, tensor in tensors(run, "ema").items()}
        torch.testing.assert_close(load_file(out / name), expected, rtol=0, atol=0)
    assert serialization.read_tensors.call_count == 3 * len(expected)
    assert "fp32, bf16, fp16" in cli_with_workers(*COMMANDS["export"], run.id, "--dtype=int8", "--out", out / "x").err


def test_weights_beyond_fp16_are_refused(store, toy, out):
    run = train(store, toy, "optimizer.lr=1e6", "train.steps=1", "unset=ema")
    result = cli_with_workers(*COMMANDS["export"], run.id, "--dtype=fp16", "--out", out / "x")
    assert result.code == 2 and "--dtype bf16" in result.err and not files_in(out)
