"""Hostile input is rejected within tight CPU and memory limits, and shell or YAML metacharacters stay literal."""

import io
import json
import os
import pickle
import resource
import struct
import subprocess
import sys
import zipfile
import zlib

import pytest
import torch
import yaml
from helpers import RUNNER, STAGE1, TOY, cli, options, resume, train
from layouts import Payload, indexed, write_lmdb

from runner.errors import Exit
from runner.plugin import Column

SECONDS, BYTES = 20, 1 << 30


def capped(*command, more_bytes=0):
    """Run a command under CPU time and memory limits, and assert that it prints no traceback."""

    def cap():
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (BYTES + more_bytes,) * 2)

    done = subprocess.run(list(map(str, command)), preexec_fn=cap, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def doubling(depth):
    """Return a "billion laughs" dict: small as a pickle, with 2 ** depth leaves when walked."""
    table = {"x": "1"}
    for _ in range(depth):
        table = {"a": table, "b": table}
    return table


def self_referential():
    table = {}
    table["self"] = table
    return table


CHAIN = {f"{n}.toml": f'extends = ["{n + 1}.toml", "{n + 1}.toml"]' for n in range(60)} | {"60.toml": ""}
MANIFESTS = {
    "extend each other": {"m.toml": 'extends = "b.toml"', "b.toml": 'extends = "m.toml"'},
    "more than 100 files": {"m.toml": 'extends = "0.toml"', **CHAIN},
    "stages form a cycle": {"m.toml": f'init.from = "b.toml"\n{TOY}', "b.toml": f'init.from = "m.toml"\n{TOY}'},
    "nested": {"m.toml": "a = " + "[" * 400_000},
    "larger than 1 MiB": {"m.toml": 'extends = "/dev/zero"'},
    "the maximum is 256": {"m.toml": f"{TOY}[sweep]\n" + "".join(f"k{n} = [1, 2]\n" for n in range(99))},
    "at most 4096": {"m.toml": f'extends = "{STAGE1}"\nmodel.blocks = 1_000_000_000'},
    "is outside": {"m.toml": TOY.replace('"numbers"', '"list.txt"'), "list.txt": "../../secret.json"},
    "nested too deeply": {"m.toml": TOY.replace('"numbers"', '"d.jsonl"'), "d.jsonl": '{"x":' * 300 + "1" + "}" * 300},
}


@pytest.mark.parametrize("cause", MANIFESTS)
def test_a_hostile_manifest_or_table_is_refused_under_the_caps(tmp_path, store, cause):
    for name, text in MANIFESTS[cause].items():
        (tmp_path / name).write_text(text)
    done = capped(*RUNNER, "launch", tmp_path / "m.toml")
    assert done.returncode == Exit.BAD_INPUT and cause in done.stderr, done.stderr


def png_bomb():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(1 << 24))) + chunk(b"IEND", b"")


def zip_bomb():
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", bytes(1 << 24))
        archive.infolist()[0].file_size = 1 << 40
    return stream.getvalue()


READ_ALL = """
import sys
from runner.data.sources import lmdb_files
from runner.errors import Unreadable
from runner.media import arrays, images
from runner.storage import Location
folder = Location.of(sys.argv[1])
for name, read in {"a.png": images.read_image, "a.npz": arrays.read_arrays, "a.pt": arrays.read_arrays}.items():
    try:
        read(folder / name)
    except Unreadable as reason:
        print(reason)
for record in lmdb_files.read_lmdb(folder / "db", None):
    print(record.problem)
"""


def test_bombs_and_pickles_in_data_are_refused_under_the_caps(tmp_path):
    (tmp_path / "a.png").write_bytes(png_bomb())
    (tmp_path / "a.npz").write_bytes(zip_bomb())
    torch.save(Payload(tmp_path / "ran"), tmp_path / "a.pt")
    values = [pickle.dumps(doubling(60)), pickle.dumps(self_referential()), b"\x80\x04]r\xff\xff\xff\x7f."]
    write_lmdb(tmp_path / "db", [(b"%d" % n, value) for n, value in enumerate(values)], subdir=True)
    reasons = capped(sys.executable, "-c", READ_ALL, tmp_path, more_bytes=BYTES).stdout.splitlines()
    causes = ["pixels", "would unpack", "plain arrays", "many times over", "nested too deeply", "more objects"]
    assert [cause in reason for cause, reason in zip(causes, reasons, strict=True)] == [True] * 6, reasons
    assert not (tmp_path / "ran").exists()


def test_a_pickle_in_a_checkpoint_or_in_weights_runs_nothing(store, toy, tmp_path):
    run = train(store, toy, stop_after=2)
    checkpoint, payload = run.checkpoint(), pickle.dumps(Payload(tmp_path / "ran"))
    name = next(name for name, entry in checkpoint.files.items() if entry["part"] == "weights")
    # Commit it with a matching checksum, as anyone with write access to the store could.
    checkpoint.commit(
        run.latest(), checkpoint.files | dict([checkpoint.write(run.latest(), "weights", name[16:], payload)])
    )
    assert f"{name} is not a safetensors file" in resume(run, expect=Exit.BAD_INPUT).status()["message"]

    (tmp_path / "w.pt").write_bytes(payload)
    refused = train(store, toy, f"init.from={tmp_path / 'w.pt'}", expect=Exit.BAD_INPUT)
    assert "more than tensors" in refused.status()["message"] and not (tmp_path / "ran").exists()


def test_an_unnamed_index_column_a_huge_unused_cell_and_a_named_pipe_are_ignored(tmp_path, cache):
    (tmp_path / "metadata.csv").write_text(f",x,score,notes\n0,a,5,{'n' * 200_000}\n1,b,1,\n2,c,6,\n")
    os.mkfifo(tmp_path / "pipe.csv")
    summary, index = indexed(tmp_path, {"x": Column("x")}, cache, filters={"good": {"column": "score", "min": 4.0}})
    assert [index[row]["x"] for row in range(summary.rows)] == ["a", "c"]


ODD = ["$(touch x) `y` ${HOME} $$ 'a' \"b\" \\ ; & | > #", "a: b\n- {c} [d] *e &f !g %h", "1e-3", "089", "y", "~"]


@pytest.mark.parametrize("launcher", ["compose", "kubernetes"])
def test_metacharacters_reach_a_container_as_text(toy, tmp_path, launcher):
    store, variables = tmp_path / ODD[0], {f"V{n}": text for n, text in enumerate(ODD)}
    settings = [f"launch.env.{name}={json.dumps(text)}" for name, text in variables.items()]
    settings += [
        f"name={json.dumps(ODD[1])}",
        "launch.image=x",
        f"launch.mounts=[{{path='{tmp_path}', read_only=false}}]",
    ]
    result = cli("launch", toy, "--on", launcher, "--dry-run", "--runs", store, *options("--set", settings))
    first = next(yaml.safe_load_all(result.out))
    if launcher == "compose":
        found, (run, _) = (first["services"]["node0"][key] for key in ("environment", "command"))
    else:
        (container,) = first["spec"]["template"]["spec"]["containers"]
        found, run = {entry["name"]: entry["value"] for entry in container["env"]}, container["args"][0]
    # Compose and Kubernetes both read $$ as $. Unlike PyYAML, they parse the last values as numbers or booleans unless
    # those are quoted.
    assert {name: found[name] for name in variables} == {k: text.replace("$", "$$") for k, text in variables.items()}
    assert run.startswith(str(store).replace("$", "$$")) and all(f"'{text}'" in result.out for text in ODD[2:])


def test_metacharacters_reach_a_slurm_task_as_text(toy, tmp_path):
    store, tools = tmp_path / ODD[0], tmp_path / "bin"
    tools.mkdir()
    for name, script in {"sbatch": "exec sh", "srun": 'printf "%s\\n" "$@"'}.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    script = cli("launch", toy, "--on", "slurm", "--dry-run", "--runs", store, "--run-id", "r").out
    environment = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"}
    output = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.splitlines()[-2:] == [f"{store}/r", "1"] and not (tmp_path / "x").exists()
