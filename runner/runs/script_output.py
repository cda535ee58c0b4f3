"""A script run's output folder in the run store.

On a file system it is the plain folder `output/`, in which the script writes directly. An object store cannot replace
several files at once, so there each upload is a new object in `output-files/`, and small indexes say which objects make
up the folder:

attempts/N/output-start.json   What the attempt started with, or null for a plain folder. Node 0 writes it once.
attempts/N/output-K.json       What node K has written and deleted since. Replacing it commits a snapshot.

An attempt writes only its own indexes, so one that has been superseded cannot change what its successor sees.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from runner.errors import RunnerError, UserError
from runner.processes import StopFlag
from runner.runs.attempt import Attempt
from runner.runs.run import Run
from runner.storage import Location

OBJECTS = "output-files"
START = "output-start"
TRANSFERS = 8
"""How many files are uploaded or downloaded at a time."""
_CHECKPOINT_FOLDER = re.compile(r"(.*?(?:checkpoint|ckpt|step|epoch|iter|iteration)s?[-_=.]?\d[^/]*)/", re.IGNORECASE)


class StoredFile(TypedDict):
    """One file of the output folder."""

    key: str
    """The object that holds it, relative to the run's folder. Empty for a symbolic link."""
    link: str
    """The target, if it is a symbolic link."""
    size: int
    modified: int
    """In nanoseconds."""


Files = dict[str, StoredFile]


@dataclass
class NodeIndex:
    """One node's changes to the output folder. The field names are JSON keys in the run store."""

    written: Files = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    """Files that the attempt started with, and whole checkpoint folders."""
    series: list[str] = field(default_factory=list)
    """The `series_of` each checkpoint folder that this node has written to, whether or not it is uploaded yet."""
    final: bool = False
    """Whether the script exited cleanly on this node, and everything that it wrote is in `written`."""


def checkpoint_folder(path: str) -> str | None:
    """Return the outermost numbered folder, such as `checkpoint-500`, that holds this file."""
    return match[1] if (match := _CHECKPOINT_FOLDER.match(path)) else None


def series_of(folder: str) -> str:
    """Return what the names of successive checkpoint folders have in common."""
    parent, slash, name = folder.rpartition("/")
    return parent + slash + re.sub(r"\d+", "#", name)


def merged(start: Files, nodes: Iterable[NodeIndex]) -> Files:
    """Return the folder that results from all nodes' changes. Where several wrote a file, the newest one counts.

    A checkpoint folder is left out until every node that takes part in such checkpoints has uploaded its share.
    """
    indexes = list(nodes)
    shares = [(index, {checkpoint_folder(path) for path in index.written}) for index in indexes if not index.final]
    incomplete = {
        folder
        for folder in {checkpoint_folder(path) for index in indexes for path in index.written}
        if folder and any(series_of(folder) in index.series and folder not in own for index, own in shares)
    }
    deleted = {path for index in indexes for path in index.deleted}
    files = {path: file for path, file in start.items() if not {path, checkpoint_folder(path)} & deleted}
    written = (item for index in indexes for item in index.written.items())
    for path, file in sorted(written, key=lambda item: item[1]["modified"]):
        if (folder := checkpoint_folder(path)) not in incomplete and folder not in deleted:
            files[path] = file
    return files


def node_indexes(attempt: Attempt) -> dict[int, NodeIndex]:
    """Return the latest index of each of the attempt's nodes."""
    nodes = range(attempt.record["spec"]["manifest"]["parallel"]["nodes"])
    return {node: NodeIndex(**attempt.read(f"output-{node}")) for node in nodes}


def snapshot(run: Run) -> Files | None:
    """Return the files of the latest snapshot, or None if the output is a plain folder."""
    # The attempt decides, not the store's kind, because a run may have been copied from one store to another.
    for attempt in reversed(run.attempts()):
        if start := attempt.read(START):
            return None if start["files"] is None else merged(start["files"], node_indexes(attempt).values())
    return None


def stored_files(run: Run) -> Files:
    """Return the files of the run's output folder, in whichever form it is stored."""
    if (files := snapshot(run)) is not None:
        return files
    return {
        path: StoredFile(key=f"{run.output.name}/{path}", link="", size=size, modified=0)
        for path, size in run.output.sizes().items()
    }


def has_output(run: Run) -> bool:
    return bool(stored_files(run))


def unused_objects(run: Run, needed: Files) -> dict[str, int]:
    """Return the size of each uploaded object that is not among the `needed` files, by key."""
    keys = {file["key"] for file in needed.values()}
    found = {f"{OBJECTS}/{name}": size for name, size in (run.folder / OBJECTS).sizes().items()}
    return {key: size for key, size in found.items() if key not in keys}


def copy_output(run: Run, target: Location) -> None:
    """Copy the run's output folder to a new or empty local folder. A failed copy leaves nothing there."""
    if not run.latest().is_script:
        raise UserError(f"{run.id} is not a script run. Get its weights with: {run.command('export', '--out', 'PATH')}")
    if not target.is_local or os.path.isfile(target.uri) or target.names():
        raise UserError(f"{target} is not a new or empty folder on this machine. Choose another.")
    if f"{target.uri}/".startswith(f"{run.folder.uri}/"):
        raise UserError(f"{target} is inside the run's own folder. Choose another.")
    if not (files := stored_files(run)):
        raise UserError(f"{run.id} has no output in the run store. Its script must write to $RUNNER_OUTPUT_DIR.")
    os.makedirs(target.parent.uri, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".runner-", dir=target.parent.uri) as staging:
        copy = Path(staging, "output")
        if run.output.is_local and snapshot(run) is None:
            shutil.copytree(run.output.uri, copy, symlinks=True)
        else:
            try:
                download(run.folder, files, copy)
            except RunnerError as error:
                if files == stored_files(run):
                    raise
                raise RunnerError(f"{run.id} replaced some of its output during the download. Try again.") from error
        # An existing folder is kept, because it may be a mount point or the user's working directory.
        if target.exists():
            for entry in copy.iterdir():
                shutil.move(entry, target.uri)
        else:
            copy.rename(target.uri)


def download(run_folder: Location, files: Mapping[str, StoredFile], target: Path, stop: StopFlag | None = None) -> None:
    """Copy stored files into a local folder, with their modification times. `stop` abandons the copy."""

    def fetch(path: str) -> None:
        file, local = files[path], target / path
        if stop and stop.requested:
            return
        local.parent.mkdir(parents=True, exist_ok=True)
        if file["link"]:
            local.symlink_to(file["link"])
            return
        source = run_folder / file["key"]
        try:
            source.fs.get_file(source.uri, str(local))
        except FileNotFoundError:
            raise RunnerError(f"The output file {path} is missing from the run store: {source}") from None
        if (size := local.stat().st_size) != file["size"]:
            raise RunnerError(f"The output file {path} has {size} bytes in {source}, but had {file['size']}.")
        if file["modified"]:
            os.utime(local, ns=(file["modified"],) * 2)

    with ThreadPoolExecutor(TRANSFERS) as pool:
        list(pool.map(fetch, files))
    # transformers decides which checkpoint to delete by the times of the folders.
    times = {
        parent: file["modified"]
        for path, file in sorted(files.items(), key=lambda item: item[1]["modified"])
        for parent in Path(path).parents
    }
    for folder, modified in times.items():
        if modified and (target / folder).is_dir():
            os.utime(target / folder, ns=(modified, modified))
