"""Reproducible tar archives, for the image's build context and for a script's folder."""

import io
import tarfile
from collections.abc import Iterable

_MTIME = 10**9
"""Not 0: packages are built into wheels, and zip files cannot store times before 1980."""


def reproducible_tar(files: Iterable[tuple[str, bytes, bool]]) -> bytes:
    """Return an archive of (path, contents, is executable) entries. Times and owners are fixed."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for path, data, is_executable in files:
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode, entry.mtime = len(data), 0o755 if is_executable else 0o644, _MTIME
            archive.addfile(entry, io.BytesIO(data))
    return stream.getvalue()
