"""Keeps a node's local output folder in an object store. `runner.runs.script_output` describes the stored form."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from runner.agent.script.settling import FileState, FolderWatcher, by_group, group_of, is_truncated, state_of
from runner.runs.attempt import Attempt
from runner.runs.script_output import (
    OBJECTS,
    START,
    TRANSFERS,
    Files,
    NodeIndex,
    StoredFile,
    checkpoint_folder,
    merged,
    node_indexes,
    series_of,
)
from runner.storage import slug

_QUIET_PERIODS_BETWEEN_LOGS = 3
_QUIET_PERIODS_BEFORE_WARNING = 30


class OutputMirror:
    """Uploads the groups of files that are complete, and commits them as a snapshot.

    `folder` must already hold the files that the attempt starts with. `staging` is a folder on the same file system.
    """

    def __init__(
        self, attempt: Attempt, node: int, folder: Path, staging: Path, quiet: float, say: Callable[[str], None]
    ) -> None:
        self._attempt, self._node, self._folder, self._staging = attempt, node, folder, staging
        self._quiet, self._say = quiet, say
        self._watcher = FolderWatcher(folder, is_only_node=attempt.spec.manifest.parallel.nodes == 1)
        self._start: Files = attempt.read(START)["files"]
        self._index = NodeIndex()
        self._stored = dict(self._watcher.files)
        """The state that each local file had when it was downloaded or last committed."""
        self._keys = {file["key"] for file in self._start.values()}
        """The objects that this node deletes once they are no longer in the snapshot."""
        self._waiting_since: dict[str, float] = {}
        self._logs_sent_at = -float("inf")
        self._warnings: set[str] = set()

    def poll(self, being_written: Collection[str], now: float | None = None) -> None:
        """Look at the folder once, and upload what has settled. Errors are logged, and the next call tries again."""
        now = time.monotonic() if now is None else now
        try:
            self._watcher.look(now, being_written, self._quiet)
            self._announce_series()
            self._publish(self._settled(now))
        except OSError as error:
            self._warn(f"Warning: the output folder could not be uploaded. It will be tried again. {error}")

    def finish(self, *, clean: bool, now: float | None = None) -> None:
        """Upload the rest, after the script has exited. Unless it did so cleanly, it may have been saving."""
        now, watcher = time.monotonic() if now is None else now, self._watcher
        was_open = {path for path in watcher.files if watcher.was_open(path)}
        watcher.look(now, (), self._quiet)
        self._announce_series()
        paths = []
        for group, changed in by_group(self._changed()).items():
            doubtful = set() if clean else self._doubtful(group, changed, was_open, now)
            if doubtful:
                names = group if checkpoint_folder(changed[0]) else ", ".join(sorted(doubtful)[:10])
                self._say(f"Not uploaded, since the script may have ended while saving: {names}")
            paths += [path for path in changed if path not in doubtful]
        self._publish(paths, exited=True, final=clean)
        if missed := [path for path in set(paths).intersection(self._changed()) if not watcher.is_log(path)]:
            raise OSError(f"Another process was still changing files, so {missed[0]} is not in the run store.")

    def _doubtful(self, group: str, changed: list[str], was_open: set[str], now: float) -> set[str]:
        """Return the changed files of a group that may belong to a save that was cut short."""
        watcher = self._watcher
        files = [path for path in changed if not watcher.is_appended(path)]
        cut = [path for path in files if path in was_open or is_truncated(self._folder / path)]
        if checkpoint_folder(changed[0]):
            is_unproven = watcher.is_first_checkpoint(group) and watcher.idle_seconds(group, now) < self._quiet
            return set(changed) if cut or is_unproven or watcher.lacks_files(group, now) else set()
        if not cut:
            return set()
        began = min(watcher.files[path].modified for path in cut) - self._quiet * 1e9
        return {path for path in files if watcher.files[path].modified >= began}

    def _changed(self) -> list[str]:
        return [path for path, state in self._watcher.files.items() if state != self._stored.get(path)]

    def _settled(self, now: float) -> list[str]:
        """Return the changed files that are ready for a snapshot."""
        watcher, changed = self._watcher, self._changed()
        logs = [path for path in changed if watcher.is_log(path)]
        waiting = by_group(path for path in changed if not watcher.is_log(path))
        idle = {group: watcher.idle_seconds(group, now) for group in waiting}
        ready = [g for g in waiting if idle[g] >= self._quiet and not watcher.lacks_files(g, now)]
        # Wait a little for the other groups: one may name the checkpoint that is ready, as a "latest" file does.
        if len(ready) < len(waiting) and all(idle[group] < 2 * self._quiet for group in ready):
            ready = []
        ready += self._overdue({group: paths for group, paths in waiting.items() if group not in ready}, ready, now)
        if ready or (logs and now - self._logs_sent_at >= _QUIET_PERIODS_BETWEEN_LOGS * self._quiet):
            self._logs_sent_at = now
            return [*(path for group in ready for path in waiting[group]), *logs]
        return []

    def _overdue(self, waiting: dict[str, list[str]], ready: list[str], now: float) -> list[str]:
        """Return a complete checkpoint of each series whose folders come and go too fast to settle.

        Warn of anything else that has been waiting for long.
        """
        stuck = set(map(series_of, waiting)) - set(map(series_of, ready))
        self._waiting_since = {series: self._waiting_since.get(series, now) for series in stuck}
        watcher, found = self._watcher, []
        for series, since in list(self._waiting_since.items()):
            groups = [group for group in waiting if series_of(group) == series and now - since > self._quiet]
            if complete := [group for group in groups if watcher.is_evidently_complete(group, waiting[group])]:
                found.append(max(complete, key=lambda group: watcher.files[waiting[group][0]].modified))
                del self._waiting_since[series]
            elif now - since > _QUIET_PERIODS_BEFORE_WARNING * self._quiet:
                self._warn(
                    f"Warning: {series or 'the top level'} of the output folder is not uploaded yet, because it is "
                    f"incomplete, open for writing, or never idle for script.quiet_seconds = {self._quiet:g}."
                )
        return found

    def _announce_series(self) -> None:
        """Record which checkpoints this node takes part in, so that they do not count as complete without its share."""
        series = {series_of(folder) for path in self._changed() if (folder := checkpoint_folder(path))}
        if not series.issubset(self._index.series):
            self._commit(replace(self._index, series=sorted({*series, *self._index.series})))

    def _publish(self, paths: list[str], *, exited: bool = False, final: bool = False) -> None:
        """Upload these files and commit them, together with the deletions that they make safe."""
        states = {path: self._watcher.files[path] for path in paths}
        uploaded = self._upload(states, exited)
        folders = {checkpoint_folder(path) for path in uploaded}
        index = replace(
            self._index,
            written=self._index.written | uploaded,
            deleted=[name for name in self._index.deleted if name not in folders and name not in uploaded],
            final=final,
        )
        gone = self._safe_deletions(index, uploaded)
        if not (uploaded or gone or final):
            return
        remaining = {checkpoint_folder(path) for path in self._watcher.files}
        whole = {folder for path in gone if (folder := checkpoint_folder(path)) and folder not in remaining}
        index.written = {path: file for path, file in index.written.items() if path not in gone}
        index.deleted = sorted({*index.deleted, *whole, *(gone & self._start.keys())})
        self._commit(index)
        accepted = {path: states[path] for path in uploaded}
        self._stored = {path: state for path, state in self._stored.items() if path not in gone} | accepted
        if names := sorted(filter(None, folders)):
            self._say(f"Uploaded {', '.join(names)} to the run store.")
        self._delete_unused_objects()

    def _upload(self, states: dict[str, FileState], exited: bool) -> Files:
        """Upload files, and return those of the groups that did not change meanwhile."""
        self._staging.mkdir(exist_ok=True)
        try:
            # Stage everything first, because the script may delete or overwrite files during a long upload.
            staged = {path: self._stage(path, state, exited) for path, state in states.items()}
            with ThreadPoolExecutor(TRANSFERS) as pool:
                sent = dict(zip(states, pool.map(self._send, states, states.values(), staged.values()), strict=True))
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)
        spoiled = {group_of(path) for path, file in sent.items() if file is None and not self._watcher.is_log(path)}
        return {path: file for path, file in sent.items() if file and group_of(path) not in spoiled}

    def _stage(self, path: str, state: FileState, exited: bool) -> Path | None:
        """Return a file with the contents that `path` had in this state, or None if it has changed since."""
        file = self._folder / path
        if exited or state.link:
            return file
        staged = self._staging / f"{secrets.token_hex(8)}{file.suffix}"
        with contextlib.suppress(FileNotFoundError):
            # A hard link costs nothing, but does not protect a file that the script overwrites in place.
            if not (path in self._stored or self._watcher.is_log(path)):
                with contextlib.suppress(OSError):
                    os.link(file, staged)
            if not staged.exists():
                shutil.copy2(file, staged)
            if self._watcher.is_log(path) and self._watcher.is_appended(path):
                return staged
            is_being_rewritten = self._watcher.is_log(path) and (self._watcher.was_open(path) or is_truncated(staged))
            if state_of(file) == state and not is_being_rewritten:
                return staged
        return None

    def _send(self, path: str, state: FileState, staged: Path | None) -> StoredFile | None:
        if state.link:
            return StoredFile(key="", link=state.link, size=0, modified=state.modified)
        if staged is None or (before := state_of(staged)) is None:
            return None
        key = f"{OBJECTS}/{self._attempt.number}-{secrets.token_hex(8)}-{slug(os.path.basename(path))}"
        self._keys.add(key)
        target = self._attempt.run_folder / key
        target.fs.put_file(str(staged), target.uri)
        is_intact = state_of(staged) == before and (before == state or self._watcher.is_appended(path))
        return StoredFile(key=key, link="", size=before.size, modified=state.modified) if is_intact else None

    def _safe_deletions(self, index: NodeIndex, uploaded: Files) -> set[str]:
        """Return the files that the script has deleted, except those that nothing in the store replaces yet."""
        gone = self._stored.keys() - self._watcher.files.keys()
        if not gone:
            return gone
        snapshot = self._snapshot(index)
        if index.final and all(other.final for other in (node_indexes(self._attempt) | {self._node: index}).values()):
            return gone
        newest: dict[str, int] = {}
        for path, file in snapshot.items():
            if (folder := checkpoint_folder(path)) and path in self._watcher.files:
                newest[series_of(folder)] = max(newest.get(series_of(folder), 0), file["modified"])
        renewed = {group_of(path) for path in uploaded if not self._watcher.is_log(path)}
        safe = set()
        for group, paths in by_group(gone).items():
            if checkpoint_folder(paths[0]) and group not in renewed:
                is_safe = newest.get(series_of(group), 0) > max(self._stored[path].modified for path in paths)
            else:
                is_safe = index.final or group in renewed
            safe |= set(paths) if is_safe else set()
        return safe

    def _snapshot(self, index: NodeIndex) -> Files:
        """Return the folder that a new attempt would start with, if this were this node's index."""
        return merged(self._start, (node_indexes(self._attempt) | {self._node: index}).values())

    def _commit(self, index: NodeIndex) -> None:
        self._attempt.require_ownership()
        self._attempt.write(f"output-{self._node}", asdict(index))
        self._index = index

    def _delete_unused_objects(self) -> None:
        needed = {
            file["key"] for files in (self._snapshot(self._index), self._index.written) for file in files.values()
        }
        # A successor reads the index only after it has taken over. So if there is none now, it will not need these.
        self._attempt.require_ownership()
        for key in self._keys - needed - {""}:
            (self._attempt.run_folder / key).remove()
        self._keys &= needed

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self._say(message)
