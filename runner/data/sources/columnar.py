"""Reads Parquet and Arrow files. Media may be paths, bytes, Hugging Face's {bytes, path}, or lists of numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from runner.data.sources.records import cell_bytes, content_digest, normalize_name, object_record, unhashed_digest
from runner.data.sources.table import require_columns
from runner.errors import UserError
from runner.plugin import EmbeddedFile, ReadOptions, Record
from runner.storage import Location

_BATCH_ROWS = 64
_ERRORS = (pa.ArrowException, OSError, ValueError, OverflowError)


def read_parquet(file: Location, options: ReadOptions) -> Iterator[Record]:
    try:
        with file.open() as stream:
            parquet = pq.ParquetFile(stream)
            builder = _RecordBuilder(file, parquet.schema_arrow, options, stream.seek(0, 2))
            for group in range(parquet.num_row_groups):
                metadata = parquet.metadata.row_group(group)
                chunks = map(metadata.column, range(metadata.num_columns))
                without_nulls = {
                    chunk.path_in_schema.removesuffix(".bytes")
                    for chunk in chunks
                    if chunk.statistics and chunk.statistics.null_count == 0
                }
                unread, first = [name for name in builder.unhashed if name in without_nulls], 0
                columns = [name for name in builder.columns if name not in unread]
                for batch in parquet.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False):
                    yield from builder.records(batch, ["parquet", file.uri, group], first, unread)
                    first += len(batch)
    except _ERRORS as error:
        raise UserError(f"{file} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def read_arrow(file: Location, options: ReadOptions) -> Iterator[Record]:
    """Read a file in Arrow's streaming format, which Hugging Face's `save_to_disk` writes."""
    try:
        with pa.memory_map(file.uri) if file.is_local else file.open() as stream:
            size = stream.seek(0, 2)
            stream.seek(0)
            schema = pa.ipc.read_schema(pa.ipc.read_message(stream))
            builder = _RecordBuilder(file, schema, options, size)
            # The end-of-stream marker takes the last 8 bytes.
            while (start := stream.tell()) < size - 8:
                batch = pa.ipc.read_record_batch(pa.ipc.read_message(stream), schema)
                unread = [name for name in builder.unhashed if not _bytes_of(batch[name]).null_count]
                batch = batch.select([name for name in builder.columns if name not in unread])
                for first in range(0, len(batch), _BATCH_ROWS):
                    yield from builder.records(
                        batch.slice(first, _BATCH_ROWS), ["arrow", file.uri, start], first, unread
                    )
            if stream.read(8) != b"\xff\xff\xff\xff\0\0\0\0":
                raise UserError(f"{file} is truncated: it has no end-of-stream marker.")
    except (*_ERRORS, EOFError) as error:
        raise UserError(f"{file} cannot be read as an Arrow stream: {str(error).splitlines()[0]}") from None


def read_column(kind: str, stream: Any, group: int, column: str) -> Any:
    """Read one column of a group. `group` is the number of a Parquet row group, or the offset of an Arrow batch."""
    if kind == "parquet":
        return pq.ParquetFile(stream).read_row_group(group, [column], use_threads=False)[column]
    schema = pa.ipc.read_schema(pa.ipc.read_message(stream))
    stream.seek(group)
    return pa.ipc.read_record_batch(pa.ipc.read_message(stream), schema)[column]


class _RecordBuilder:
    """Converts one file's Arrow batches to records."""

    def __init__(self, file: Location, schema: Any, options: ReadOptions, size: int) -> None:
        require_columns(
            file, options, [*dict.fromkeys(normalize_name(name) for field in schema for name in _names(field))]
        )
        top_level_names = {name.partition(".")[0] for name in options.names} | options.names
        self._file, self._options, self._size, self._rows = file, options, size, 0
        self.columns = [name for name in schema.names if normalize_name(name) in top_level_names]
        embedded = (
            name for name in self.columns if normalize_name(name) in options.files and _is_file(schema.field(name).type)
        )
        self.unhashed = [] if options.checksums else list(embedded)
        """The columns of embedded files that need not be read with checksums off, unless they have empty cells."""

    def records(self, batch: Any, place: list[Any], first: int, unread: list[str]) -> Iterator[Record]:
        # Times are read as text, since Python's datetime cannot hold nanoseconds or years after 9999.
        as_text = pa.schema([_with_times_as_text(field) for field in batch.schema])
        if self._options.version > 1 and as_text != batch.schema:
            batch = batch.cast(as_text)
        for row, cells in enumerate(batch.to_pylist(), first):
            self._rows += 1
            where = f"{self._file.name} row {self._rows}"
            for name, value in cells.items():
                if normalize_name(name) in self._options.files:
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
