"""Parquet, with media as paths, as bytes, as Hugging Face's {bytes, path}, or as lists of numbers."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from runner.data.sources.records import Embedded, Record, Wanted, content_digest, flatten, plain
from runner.data.sources.table import require_columns
from runner.errors import UserError
from runner.storage import Location


def read_parquet(file: Location, wanted: Wanted) -> Iterator[Record]:
    try:
        with file.open() as stream:
            parquet = pq.ParquetFile(stream)
            names = parquet.schema_arrow.names
            nested = [column.path for column in parquet.schema]
            require_columns(file, wanted, [*dict.fromkeys(map(plain, [*names, *nested]))])
            tops = {name.partition(".")[0] for name in wanted.names} | wanted.names
            columns, number = [name for name in names if plain(name) in tops], 0
            for group in range(parquet.num_row_groups):
                batches = parquet.iter_batches(64, [group], columns, use_threads=False)
                for row, cells in enumerate(cells for batch in batches for cells in batch.to_pylist()):
                    number += 1
                    where = f"{file.name} row {number}"
                    for name, value in cells.items():
                        if plain(name) in wanted.files:
                            cells[name] = _as_file(value, where, ["parquet", file.uri, group, row, name])
                    yield Record(where, flatten(cells))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _as_file(value: Any, where: str, place: list[Any]) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], str | bytes | dict):
        return [_as_file(entry, where, [*place, number]) for number, entry in enumerate(value)]
    path = value.get("path") if isinstance(value, dict) else None
    if (data := cell_bytes(value)) is None:
        return path if isinstance(value, dict) else value
    return Embedded(path or where, place, content_digest(data))


def cell_bytes(value: Any) -> bytes | None:
    """The file that a cell holds, if it holds one. Numbers become a .npy file."""
    if isinstance(value, dict):
        return value.get("bytes")
    if isinstance(value, list):
        file = io.BytesIO()
        try:
            np.save(file, np.array(value, np.float32))
        except (ValueError, TypeError):
            return None
        return file.getvalue()
    return value if isinstance(value, bytes) else None
