"""A new user's first commands, in an empty environment away from the checkout, and with the example plugin."""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import helpers
import pytest
from helpers import ROOT, SHORT, cli, options

UV = Path(sys.executable).with_name("uv")


@pytest.mark.long
@pytest.mark.parametrize(
    "source", [pytest.param("wheel", marks=pytest.mark.full), pytest.param("git", marks=pytest.mark.exhaustive)]
)
def test_from_an_empty_environment(tmp_path, source):
    variables = {
        k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV")
    }

    shell = partial(helpers.shell, cwd=tmp_path, env=variables)

    def runner(*arguments):
        return shell(tmp_path / "env/bin/runner", *arguments)

    if source == "wheel":
        shell(UV, "build", "--wheel", "--out-dir", "dist", ROOT)
    (package,) = tmp_path.glob("dist/*.whl") if source == "wheel" else [f"runner @ git+{ROOT.as_uri()}"]
    shell(UV, "venv", "--python", sys.executable, "env")
    shell(UV, "pip", "install", "--python", "env", "--constraint", ROOT / "requirements.txt", package)

    runner("new", "tts", "mine")
    runner("launch", "mine/tts_stage2.toml", *options("--set-all", (*SHORT, "data.take=0.2")))
    runner("sample", "tts-stage2", "--prompt", "seven", "--out", "out")
    runner("report", "tts-stage1", "tts-stage2", "--out", "report.html")
    assert (tmp_path / "out/0.wav").stat().st_size > 1000 and "<audio" in (tmp_path / "report.html").read_text()
    # The tag is a hash of all that the build is given.
    settings = options("--set", json.loads(os.environ.get("TEST_IMAGE_SETTINGS", "[]")))
    assert runner("image", "--dry-run", *settings) == cli("image", "--dry-run", *settings).out.strip()

    shell(
        UV,
        "pip",
        "install",
        "--python",
        "env",
        "--no-deps",
        shutil.copytree(ROOT / "examples/spiral", tmp_path / "spiral"),
    )
    runner(
        "launch", "spiral/spiral.toml", "--run-id", "spiral", "--set", "parallel.type=fsdp", "--set", "train.steps=100"
    )
    losses = [json.loads(line)["loss"] for line in runner("metrics", "spiral").splitlines()]
    assert sum(losses[-3:]) < sum(losses[:3])
