"""Times container launches: python -m benchmarks.containers [launch] [image] [--set launch.KEY=VALUE ...]

Both rows need Docker. `launch` also needs the test cluster: eval "$(.ci/test-cluster up)". `--set` takes the image's
settings, as `runner image` does. The first build, which takes minutes, is not timed.
"""

from __future__ import annotations

import argparse
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.racing import ROOT, RUNNER, TTS, options
from benchmarks.rows import print_row
from runner.runs.store import Store

TRIES = 5
LAUNCH_TARGET_SECONDS = 3
IMAGE_TARGET_SECONDS = 30


def launch(folder: Path, settings: Sequence[str]) -> Iterator[str]:
    """Time `runner launch --detach` on Kubernetes, with the image already in the registry."""
    if not (registry := os.environ.get("TEST_CLUSTER_REGISTRY")):
        sys.exit('The row "launch" needs the test cluster: eval "$(.ci/test-cluster up)" starts one.')
    flags = options([*settings, f"launch.registry={registry}"])
    _run(*RUNNER, "image", *flags)
    bucket = f"benchmark-{secrets.token_hex(3)}"
    store = Store(f"s3://{bucket}/runs")
    store.folder.fs.mkdir(bucket)
    # The cluster has no GPU, so these pods stay pending and take no CPU time from later tries.
    flags += ["--on=kubernetes", "--detach", f"--runs={store.folder}", "--set=resources.gpus=1"]
    manifest, times = TTS.with_name("tts_stage2.toml"), []
    for number in range(TRIES):
        run = store.run(f"try-{number}")
        times.append(_seconds(*RUNNER, "launch", manifest, f"--run-id={run.id}", *flags))
        _run(*RUNNER, "stop", run.folder)
    store.folder.fs.rm(bucket, recursive=True)
    yield f"An unchanged launch, until it is submitted to Kubernetes: {_summary(times, LAUNCH_TARGET_SECONDS)}"


def image(folder: Path, settings: Sequence[str]) -> Iterator[str]:
    """Time `runner image` after a one-line change. The change goes into an installed wheel, not into the checkout."""
    uv, site = Path(sys.executable).with_name("uv"), folder / "site"
    _run(uv, "build", "--wheel", "--out-dir", folder / "dist", ROOT)
    _run(uv, "pip", "install", "--no-deps", "--target", site, *(folder / "dist").glob("*.whl"))
    from_wheel = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(site)}}
    build = [*RUNNER, "image", *options(settings)]
    _run(*build, **from_wheel)
    times = []
    for _ in range(TRIES):
        with (site / "runner/train/loop.py").open("a") as source:
            source.write(f"# {secrets.token_hex()}\n")
        times.append(_seconds(*build, **from_wheel))
    yield f"The image, after a one-line change to the code: {_summary(times, IMAGE_TARGET_SECONDS)}"


def _run(*command: object, **keywords: Any) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **keywords)
    if done.returncode:
        sys.exit(f"{done.args} failed:\n{done.stdout}{done.stderr}")


def _seconds(*command: object, **keywords: Any) -> float:
    start = time.monotonic()
    _run(*command, **keywords)
    return time.monotonic() - start


def _summary(times: Sequence[float], target: int) -> str:
    spread = f"fastest {min(times):.1f} s, median {statistics.median(times):.1f} s, slowest {max(times):.1f} s"
    return f"{spread} of {len(times)} tries; the target is {target} s"


ROWS = {"launch": launch, "image": image}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{' or '.join(ROWS)}; by default both")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"There is no row {min(unknown)}. Choose from: {', '.join(ROWS)}.")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for name in arguments.rows or ROWS:
        print_row(ROWS[name], arguments.set)


if __name__ == "__main__":
    main()
