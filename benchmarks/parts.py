"""The product's parts, put together in this process, for what a whole launch cannot show."""

from __future__ import annotations

import contextlib
import io
from pathlib import Path

import torch

from runner.data.indexing import build_index
from runner.data.interfaces import Dataset
from runner.data.samples import Samples
from runner.manifest.schema import Manifest
from runner.parallel.world import World
from runner.storage import Location
from runner.train.data import Setting, open_data

CPU = torch.device("cpu")


def opened_data(manifest: Manifest, folder: Path) -> tuple[Samples, Dataset]:
    cache = Location.of(folder / "runs/.cache")
    summary = build_index(manifest.data, manifest.model.columns(), cache)
    with contextlib.redirect_stdout(io.StringIO()):
        return open_data(Setting(manifest, summary, {}, cache, folder), World(CPU))
