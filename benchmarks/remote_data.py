"""Measures the fraction of a step that is spent waiting for tar shards on an S3 server with 50 ms of added latency."""

from __future__ import annotations

import contextlib
import csv
import io
import os
import statistics
import tarfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks import racing
from benchmarks.racing import ENDLESS, ROOT, RUNNER, TTS
from benchmarks.s3_server import Relay, minio
from runner.runs.store import Store
from runner.storage import Location

_SHARDS, _SHARD_ROWS = 24, 100
_CASES = {
    "images decoded at every step": (ROOT / "manifests/next_scale_tokenizer.toml", "pictures", 290),
    "speech from the feature cache": (TTS, "speech", 600),
}


def waiting(folder: Path) -> Iterator[str]:
    """Train each case from S3, and yield one line with its result."""
    with minio(folder) as bucket, contextlib.closing(Relay()) as relay:
        store = f"{bucket}/runs"
        for name, (manifest, demo, steps) in _CASES.items():
            _write_shards(ROOT / "runner/demo" / demo, bucket / demo)
            settings = [*ENDLESS, f"data.uri={bucket / demo}", "data.order={type='window', shards=2}", "data.workers=1"]
            command = [*RUNNER, "launch", manifest, "--runs", store, "--run-id", demo, *racing.options(settings)]
            relay.delay = 0.05
            with mock.patch.dict(os.environ, AWS_ENDPOINT_URL=relay.url), racing.running(command) as program:
                program.reach(steps)
            # The first record includes the wait for the first batch, which counts as startup time.
            records = Store(store).run(demo).metrics()[1:]
            seconds = [1 / record["steps_per_second"] for record in records]
            fraction = statistics.fmean([record["data_wait"] for record in records], seconds)
            yield f"Waiting for data, {name}: {fraction:.1%} of a step of {1000 * statistics.fmean(seconds):.0f} ms"


def _write_shards(demo: Path, folder: Location) -> None:
    with (demo / "metadata.csv").open() as table:
        rows = list(csv.DictReader(table))
    for shard in range(_SHARDS):
        with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
            for number in range(shard * _SHARD_ROWS, (shard + 1) * _SHARD_ROWS):
                file, text = demo / rows[number % len(rows)]["file_name"], rows[number % len(rows)]["text"]
                for suffix, data in ((file.suffix, file.read_bytes()), (".txt", text.encode())):
                    member = tarfile.TarInfo(f"{number}{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
        (folder / f"{shard:03}.tar").write(stream.getvalue())
