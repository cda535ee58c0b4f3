"""A run in an object store, read through one listing of its folder and through its summary.json.

The summary holds copies of the small files that describe the run. Each is stored with the ETag of its original, and is
used only if the listing shows the same ETag. So nothing that changes a run has to know about the summary: a file that
was replaced since, by any release, is read from the store.
"""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from runner.runs.attempt import HEARTBEAT_SECONDS, Attempt
from runner.runs.metrics import LatestValues
from runner.runs.run import SUMMARY, Run
from runner.storage import Location, digest, objects_under

_METRICS_PART = re.compile(r"attempts/\d+/metrics/.*")
_MAX_PROGRESS_LAG = 2 * HEARTBEAT_SECONDS
"""If progress.json is newer than the heartbeat by more seconds than this, the heartbeat's copy of it is not used."""


class Outdated(Exception):
    """Raised when a snapshot cannot give the answer, so that the run has to be read from the store itself."""


class _Copy(BaseModel):
    version: str
    text: str


class _Summary(BaseModel):
    """The contents of summary.json."""

    format: Literal[1] = 1
    files: dict[str, _Copy] = {}
    """The copies, by path within the run's folder."""
    latest: dict[str, LatestValues] = {}
    """The latest values of the metrics, under a digest of the versions of the journal parts that they come from."""


class Snapshot:
    """A read-only view of a remote run, in which `run` lists no folders and reads each file at most once."""

    def __init__(self, run: Run) -> None:
        self._original, self._stored = run, _read_summary(run)
        # Without a summary this may be any folder, such as a dataset of millions of files.
        is_run = bool(self._stored.files or (run.folder / "attempts").names())
        self.objects = self._list() if is_run else {}
        """fsspec's details for each file, by path within the run's folder."""
        self._contents: dict[str, bytes] = {}
        for path, copy in self._stored.files.items():
            if path in self.objects and copy.version == _version(self.objects[path]):
                self._contents[path] = copy.text.encode()
        self._summarized = set(self._contents)
        parts = {path: _version(entry) for path, entry in self.objects.items() if _METRICS_PART.fullmatch(path)}
        self._journals = digest(parts) if all(parts.values()) else None
        self._latest = self._stored.latest.get(self._journals) if self._journals else None

    @property
    def run(self) -> Run:
        return Run(_ListedLocation(self._original.folder.uri, self, ""))

    def read(self, path: str) -> bytes:
        if path not in self.objects:
            raise FileNotFoundError(self._original.folder / path)
        if path not in self._contents:
            self._contents[path] = (self._original.folder / path).read() if self.objects[path]["size"] else b""
        return self._contents[path]

    def use_heartbeat(self, live: Attempt) -> None:
        """Answer reads of a live attempt's progress.json with the copy in its status.json, if that is recent."""
        paths = _rewritten_files(live)
        reported, progressed = (self.objects.get(path, {}).get("LastModified") for path in paths)
        is_recent = reported and progressed and (progressed - reported).total_seconds() <= _MAX_PROGRESS_LAG
        if is_recent and (progress := live.read("status").get("progress")):
            self._contents.setdefault(paths[1], json.dumps(progress).encode())

    def latest_values(self, key: str | None) -> LatestValues:
        """Like `MetricLog.latest_values`, but from the summary if it has the answer."""
        if not (self._latest and self._latest.settles(key)):
            self._latest = self.run.metric_log().latest_values(key)
        return self._latest

    def confirm_lost(self, attempt: Attempt) -> None:
        """Raise `Outdated` if an attempt that looks lost has written anything since the listing."""
        # The summary has its status only if an earlier snapshot has confirmed this.
        if f"attempts/{attempt.number}/status.json" not in self._summarized and self._list() != self.objects:
            raise Outdated

    def save(self, live: Attempt | None) -> None:
        """Store what has been read as the run's summary, if that is news and the store is writable.

        What the `live` attempt keeps rewriting is left out.
        """
        left_out = _rewritten_files(live) if live else ()
        files = {
            path: _Copy(version=version, text=data.decode())
            for path, data in self._contents.items()
            if (version := _version(self.objects[path])) and data.isascii() and path not in left_out
        }
        latest = {self._journals: self._latest} if self._journals and self._latest and not live else {}
        if files and (summary := _Summary(files=files, latest=latest)) != self._stored:
            with contextlib.suppress(OSError):
                (file := self._original.folder / SUMMARY).write(summary.model_dump_json().encode())
                # Leave nothing behind if the run was removed in the meantime.
                if not self._original.attempt_after(None).exists():
                    file.remove()

    def _list(self) -> dict[str, dict[str, Any]]:
        # The summary is left out, so that a run's size does not depend on whether it has been listed before.
        return {path: entry for path, entry in objects_under(self._original.folder).items() if path != SUMMARY}


@dataclass(frozen=True)
class _ListedLocation(Location):
    """A file or folder of a run, as its snapshot has it."""

    snapshot: Snapshot = field(compare=False, repr=False)
    prefix: str
    """The path within the run's folder and a slash, or empty for that folder itself."""

    def __truediv__(self, name: str) -> _ListedLocation:
        return _ListedLocation(f"{self.uri}/{name}", self.snapshot, f"{self.prefix}{name}/")

    def exists(self) -> bool:
        return self.prefix[:-1] in self.snapshot.objects or bool(self.sizes())

    def names(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self.sizes() if path})

    def sizes(self) -> dict[str, int]:
        objects, prefix = self.snapshot.objects, self.prefix
        return {path.removeprefix(prefix): objects[path]["size"] for path in objects if path.startswith(prefix)}

    def read(self, most: int | None = None) -> bytes:
        return self.snapshot.read(self.prefix[:-1])[:most]

    def modified(self) -> float:
        listed = self.snapshot.objects[self.prefix[:-1]].get("LastModified")
        return listed.timestamp() if isinstance(listed, datetime) else super().modified()

    def write(self, data: bytes, *, durable: bool = False) -> None:
        raise Outdated


def _rewritten_files(attempt: Attempt) -> tuple[str, str]:
    return f"attempts/{attempt.number}/status.json", f"attempts/{attempt.number}/progress.json"


def _read_summary(run: Run) -> _Summary:
    """Return the run's summary, or an empty one if it is missing, corrupt or of a later format."""
    with contextlib.suppress(OSError, ValueError):
        return _Summary.model_validate_json((run.folder / SUMMARY).read())
    return _Summary()


def _version(entry: dict[str, Any]) -> str | None:
    """Return what identifies the contents of a listed file, or None in a store that has no ETags."""
    return f"{entry['size']} {etag}" if (etag := entry.get("ETag") or entry.get("etag")) else None
