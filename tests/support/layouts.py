"""Writes the same samples in each data layout, with the libraries that users would use, and reads them back."""

import csv
import io
import json
import os
import pickle
import tarfile
from pathlib import Path
from types import SimpleNamespace

import lmdb
import pyarrow as pa
import pyarrow.parquet as pq

from runner.data.index import Index
from runner.data.indexing import INDEX_FOLDER, build_index
from runner.plugin import Column, DataSource

LAYOUTS = ("folder", "csv", "jsonl", "json", "captions", "parquet", "tar", "lmdb")
IMAGES = {"image": Column("file_name", "image"), "text": Column("text")}
"""The columns of a model that reads captioned images."""


def saved(save, *arguments, **keywords):
    """Return the bytes that `save(file, ...)` writes."""
    save(file := io.BytesIO(), *arguments, **keywords)
    return file.getvalue()


def file_of(data):
    """Return these bytes as a file that the media readers accept."""
    return SimpleNamespace(name="file", read=lambda: data)


def files(folder, tree):
    """Write a mapping of relative paths to contents under the folder, and return the folder."""
    for name, data in tree.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return folder


def indexed(uri, columns, cache, /, **settings):
    """Index the data at the URI, and return the summary and the index."""
    summary = build_index(DataSource.of(settings.pop("type", None), uri=str(uri), **settings), columns, cache)
    return summary, Index(Path((cache / INDEX_FOLDER / summary.file).uri))


def shown(found, file=lambda cell: cell.name):
    """Return the rows of an `indexed` result as plain dicts, with `file` applied to each file cell."""

    def plain(cell):
        return [*map(plain, cell)] if isinstance(cell, list) else file(cell) if hasattr(cell, "read") else cell

    index = found[1]
    return [{role: plain(cell) for role, cell in index[row].items()} for row in range(len(index))]


def read_samples(folder, every=1):
    """Return (name, bytes, other fields) for the samples of a folder with a metadata.csv."""
    with (folder / "metadata.csv").open() as table:
        rows = list(csv.DictReader(table))[::every]
    return [(Path(name := row.pop("file_name")).name, (folder / name).read_bytes(), row) for row in rows]


def write_tar(file, members):
    with tarfile.open(file, "w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_lmdb(file, entries, *, subdir):
    with lmdb.open(str(file), subdir=subdir, map_size=1 << 26) as database, database.begin(write=True) as transaction:
        for key, value in entries:
            transaction.put(key, value)


def write(layout, samples, folder, media="audio"):
    """Write the samples in this layout, and return the data's URI relative to the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    halves = (samples[::2], samples[1::2])
    if layout == "parquet":
        for number, half in enumerate(halves):
            rows = [{media: {"bytes": data, "path": name}, **fields} for name, data, fields in half]
            pq.write_table(pa.Table.from_pylist(rows), folder / f"train-{number}.parquet", row_group_size=5)
    elif layout == "tar":
        for number, half in enumerate(halves):
            members = [(name, data) for name, data, _ in half]
            members += [(f"{Path(name).stem}.json", json.dumps(fields).encode()) for name, _, fields in half]
            write_tar(folder / f"{number:03}.tar", members)
    elif layout == "lmdb":
        entries = [(name.encode(), pickle.dumps({media: data, **fields})) for name, data, fields in samples]
        write_lmdb(folder, entries, subdir=True)
    else:
        return _write_standalone(layout, samples, folder)
    return ""


def _write_standalone(layout, samples, folder):
    rows = [{"file_name": name, **fields} for name, _, fields in samples]
    for name, data, _ in samples:
        (folder / name).write_bytes(data)
    if layout == "captions":
        for name, _, fields in samples:
            (folder / name).with_suffix(".txt").write_text(f"{fields['text']}\n")
            (folder / name).with_suffix(".json").write_text(json.dumps({"speaker": fields.get("speaker")}))
        return ""
    name = {"folder": "metadata.csv", "csv": "list.csv", "jsonl": "metadata.jsonl", "json": "all.json"}[layout]
    with (folder / name).open("w", newline="") as file:
        if name.endswith(".csv"):
            table = csv.DictWriter(file, rows[0], delimiter="," if layout == "folder" else ";")
            table.writeheader()
            table.writerows(rows)
        else:
            file.write(json.dumps(rows) if layout == "json" else "\n".join(map(json.dumps, rows)))
    return "" if name.startswith("metadata") else name


class Payload:
    """Creates the folder `mark` if it is ever unpickled."""

    def __init__(self, mark):
        self.mark = str(mark)

    def __reduce__(self):
        return os.mkdir, (self.mark,)
