"""Parquet and Arrow, with media as paths, as bytes, as Hugging Face's {bytes, path}, or as lists of numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from runner.data.sources.records import cell_bytes, content_digest, object_record, plain, unhashed_digest
from runner.data.sources.table import require_columns
from runner.errors import UserError
from runner.plugin import EmbeddedFile, ReadOptions, Record
from runner.storage import Location

_ROWS_AT_ONCE = 64
_ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError)


def read_parquet(file: Location, wanted: ReadOptions) -> Iterator[Record]:
    try:
        with file.open() as stream:
            parquet = pq.ParquetFile(stream)
            table = _Table(file, parquet.schema_arrow, wanted, stream.seek(0, 2))
            for group in range(parquet.num_row_groups):
                metadata = parquet.metadata.row_group(group)
                chunks = map(metadata.column, range(metadata.num_columns))
                full = {
                    chunk.path_in_schema.removesuffix(".bytes")
                    for chunk in chunks
                    if chunk.statistics and chunk.statistics.null_count == 0
                }
                unread, first = [name for name in table.unhashed if name in full], 0
                columns = [name for name in table.columns if name not in unread]
                for batch in parquet.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False):
                    yield from table.records(batch, ["parquet", file.uri, group], first, unread)
                    first += len(batch)
    except _ERRORS as error:
        raise UserError(f"{file} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def read_arrow(file: Location, wanted: ReadOptions) -> Iterator[Record]:
    """Arrow's streaming format, which `save_to_disk` writes."""
    try:
        with pa.memory_map(file.uri) if file.is_local else file.open() as stream:
            size = stream.seek(0, 2)
            stream.seek(0)
            schema = pa.ipc.read_schema(pa.ipc.read_message(stream))
            table = _Table(file, schema, wanted, size)
            # The end mark has 8 bytes.
            while (start := stream.tell()) < size - 8:
                batch = pa.ipc.read_record_batch(pa.ipc.read_message(stream), schema)
                unread = [name for name in table.unhashed if not _bytes_of(batch[name]).null_count]
                batch = batch.select([name for name in table.columns if name not in unread])
                for first in range(0, len(batch), _ROWS_AT_ONCE):
                    yield from table.records(
                        batch.slice(first, _ROWS_AT_ONCE), ["arrow", file.uri, start], first, unread
                    )
            if stream.read(8) != b"\xff\xff\xff\xff\0\0\0\0":
                raise UserError(f"{file} is cut short: it has no end mark.")
    except (*_ERRORS, EOFError) as error:
        raise UserError(f"{file} cannot be read as an Arrow stream: {str(error).splitlines()[0]}") from None


def read_column(kind: str, stream: Any, group: int, column: str) -> Any:
    """Of the Parquet row group with this number, or the Arrow batch at this offset."""
    if kind == "parquet":
        return pq.ParquetFile(stream).read_row_group(group, [column], use_threads=False)[column]
    schema = pa.ipc.read_schema(pa.ipc.read_message(stream))
    stream.seek(group)
    return pa.ipc.read_record_batch(pa.ipc.read_message(stream), schema)[column]


class _Table:
    """Makes records of one file's batches."""

    def __init__(self, file: Location, schema: Any, wanted: ReadOptions, size: int) -> None:
        require_columns(file, wanted, [*dict.fromkeys(plain(name) for field in schema for name in _names(field))])
        tops = {name.partition(".")[0] for name in wanted.names} | wanted.names
        self._file, self._wanted, self._size, self._rows = file, wanted, size, 0
        self.columns = [name for name in schema.names if plain(name) in tops]
        embedded = (name for name in self.columns if plain(name) in wanted.files and _is_file(schema.field(name).type))
        self.unhashed = [] if wanted.checksums else list(embedded)
        """The columns of embedded files that need not be read, as long as no cell is empty."""

    def records(self, batch: Any, place: list[Any], first: int, unread: list[str]) -> Iterator[Record]:
        # Python has no type for nanoseconds, nor for the year 10000.
        as_text = pa.schema([_with_times_as_text(field) for field in batch.schema])
        if self._wanted.version > 1 and as_text != batch.schema:
            batch = batch.cast(as_text)
        for row, cells in enumerate(batch.to_pylist(), first):
            self._rows += 1
            where = f"{self._file.name} row {self._rows}"
            for name, value in cells.items():
                if plain(name) in self._wanted.files:
                    cells[name] = _as_file(value, where, [*place, row, name])
            for name in unread:
                cells[name] = EmbeddedFile(where, [*place, row, name], unhashed_digest(f"{where} {name} {self._size}"))
            yield object_record(where, cells)


def _names(field: Any) -> Iterator[str]:
    yield field.name
    for child in field.type if pa.types.is_struct(field.type) else ():
        yield from (f"{field.name}.{name}" for name in _names(child))


def _is_file(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" for field in kind)
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _bytes_of(cells: Any) -> Any:
    return cells.flatten()[cells.type.get_field_index("bytes")] if pa.types.is_struct(cells.type) else cells


def _with_times_as_text(field: Any) -> Any:
    kind = field.type
    if pa.types.is_temporal(kind):
        return field.with_type(pa.string())
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct([_with_times_as_text(child) for child in kind]))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        make = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return field.with_type(make(_with_times_as_text(kind.value_field)))
    return field


def _as_file(value: Any, where: str, place: list[Any]) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], str | bytes | dict):
        return [_as_file(entry, where, [*place, number]) for number, entry in enumerate(value)]
    path = value.get("path") if isinstance(value, dict) else None
    if (data := cell_bytes(value)) is None:
        return path if isinstance(value, dict) else value
    return EmbeddedFile(path or where, place, content_digest(data))
