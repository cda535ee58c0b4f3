"""The built-in data sources and orders."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from runner.data.index import Index, index_folder
from runner.manifest.kinds import Column, OrderSpec, SourceSpec

if TYPE_CHECKING:
    from runner.data.interfaces import Order


class Folder(SourceSpec):
    """Media files beside a metadata.csv that lists them."""

    def index(self, columns: Mapping[str, Column]) -> Index:
        renamed = {
            role: dataclasses.replace(columns[role], default_name=name, required=True)
            for role, name in self.columns.items()
        }
        return index_folder(self.uri, {**columns, **renamed})


class Shuffle(OrderSpec):
    """Every sample once an epoch, in a new order each time."""

    def build(self, size: int, seed: int) -> Order:
        from runner.data.order import Shuffled

        return Shuffled(size, seed)
