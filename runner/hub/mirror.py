"""Mirror Hugging Face Hub downloads in the run store, for pods whose local disk is deleted with them.

The mirror has the same layout as the hub's cache. Files are stored under their commit hash and never change, so the
mirror cannot go stale.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from runner.storage import Location

VARIABLE = "RUNNER_HUB_MIRROR"
"""The environment variable that holds the mirror's URI. If it is unset, nothing is mirrored."""
_COMMIT = re.compile(r"[0-9a-f]{40}")


@contextlib.contextmanager
def mirrored(source: str, revision: str | None, folder: str, name: str | None = None) -> Iterator[None]:
    """Wrap a hub download so that it uses and updates the mirror.

    On entry, mirrored files are copied into the node's hub cache. On exit, newly downloaded files are uploaded to the
    mirror. This covers the file `name` in the repository's `folder`, or all files there if `name` is None. It does
    nothing for a local `source`, or if `revision` is not a full commit hash.
    """
    if not os.environ.get(VARIABLE) or source.startswith("/") or not _COMMIT.fullmatch(revision or ""):
        yield
        return
    from filelock import FileLock
    from huggingface_hub import constants

    repository = f"models--{source.replace('/', '--')}"
    path = PurePosixPath(repository, "snapshots", revision or "", folder)
    mirror, local = Location.of(os.environ[VARIABLE]) / str(path), Path(constants.HF_HUB_CACHE, path)
    # With the lock, one rank per node copies the files and the others find them already there.
    lock = FileLock(Path(constants.HF_HUB_CACHE, ".locks", repository, "mirror.lock"))
    with lock:
        _download_missing(mirror, local, name)
    yield
    with lock:
        _upload_new(local, mirror, name)


def _files(mirror: Location) -> set[str]:
    return {name for name, entry in mirror.entries().items() if entry["type"] == "file"}


def _download_missing(mirror: Location, local: Path, only: str | None) -> None:
    for name in _files(mirror):
        if only in (None, name) and not (local / name).exists():
            local.mkdir(parents=True, exist_ok=True)
            mirror.fs.get_file((mirror / name).uri, str(partial := local / f".{name}.partial"))
            partial.replace(local / name)


def _upload_new(local: Path, mirror: Location, only: str | None) -> None:
    known = _files(mirror)
    for file in local.glob("[!.]*"):
        if only in (None, file.name) and file.is_file() and file.name not in known:
            mirror.fs.put_file(str(file), (mirror / file.name).uri)
