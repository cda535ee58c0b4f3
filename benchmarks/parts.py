"""Assembles parts of runner in this process, for measurements that a whole launch cannot give."""

from __future__ import annotations

import contextlib
import io
from pathlib import Path

import torch

from runner.data.indexing import build_index
from runner.data.prepared import IndexedData
from runner.distributed.world import World
from runner.plugin import Dataset, Manifest
from runner.storage import Location
from runner.train.data import DataContext, open_data

CPU = torch.device("cpu")


def opened_data(manifest: Manifest, folder: Path) -> tuple[IndexedData, Dataset]:
    """Index and encode a manifest's data under `folder`, and return the prepared data and the dataset."""
    cache = Location.of(folder / "runs/.cache")
    summary = build_index(manifest.data, manifest.model.columns(), cache)
    with contextlib.redirect_stdout(io.StringIO()):
        return open_data(
            DataContext(manifest=manifest, summary=summary, assets={}, cache=cache, scratch=folder), World(CPU)
        )
