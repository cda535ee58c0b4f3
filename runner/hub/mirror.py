"""A copy of hub downloads in the run store, for pods whose own disk ends with them.

The mirror has the layout of the hub's cache. A file under a commit's hash never changes, so nothing goes stale.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from runner.storage import Location

VARIABLE = "RUNNER_HUB_MIRROR"
_COMMIT = re.compile(r"[0-9a-f]{40}")


@contextlib.contextmanager
def mirrored(source: str, revision: str | None, folder: str, name: str | None = None) -> Iterator[None]:
    """Around a download of one file in a repository's folder, or of any files there.

    Beforehand the node's cache gets what the mirror has of those. Afterwards the mirror gets what it lacked.
    """
    if not os.environ.get(VARIABLE) or source.startswith("/") or not _COMMIT.fullmatch(revision or ""):
        yield
        return
    from filelock import FileLock
    from huggingface_hub import constants

    repository = f"models--{source.replace('/', '--')}"
    path = PurePosixPath(repository, "snapshots", revision or "", folder)
    mirror, local = Location.of(os.environ[VARIABLE]) / str(path), Path(constants.HF_HUB_CACHE, path)
    # One rank of a node copies, and the others then find the files there.
    lock = FileLock(Path(constants.HF_HUB_CACHE, ".locks", repository, "mirror.lock"))
    with lock:
        _restore(mirror, local, name)
    yield
    with lock:
        _keep(local, mirror, name)


def _files(mirror: Location) -> set[str]:
    return {name for name, entry in mirror.entries().items() if entry["type"] == "file"}


def _restore(mirror: Location, local: Path, only: str | None) -> None:
    for name in _files(mirror):
        if only in (None, name) and not (local / name).exists():
            local.mkdir(parents=True, exist_ok=True)
            mirror.fs.get_file((mirror / name).uri, str(partial := local / f".{name}.partial"))
            partial.replace(local / name)


def _keep(local: Path, mirror: Location, only: str | None) -> None:
    known = _files(mirror)
    for file in local.glob("[!.]*"):
        if only in (None, file.name) and file.is_file() and file.name not in known:
            mirror.fs.put_file(str(file), (mirror / file.name).uri)
