"""Parquet, with media as paths, as bytes, as Hugging Face's {bytes, path}, or as lists of numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from runner.data.sources.records import Embedded, Record, Wanted, cell_bytes, content_digest, object_record, plain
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
                    yield object_record(where, cells)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _as_file(value: Any, where: str, place: list[Any]) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], str | bytes | dict):
        return [_as_file(entry, where, [*place, number]) for number, entry in enumerate(value)]
    path = value.get("path") if isinstance(value, dict) else None
    if (data := cell_bytes(value)) is None:
        return path if isinstance(value, dict) else value
    return Embedded(path or where, place, content_digest(data))
