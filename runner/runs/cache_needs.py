"""Determines which cache files the store's runs need in order to resume without hashing or encoding again."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from runner.errors import UserError
from runner.runs.checkpoints import CorruptCheckpoint
from runner.runs.run import Run
from runner.runs.store import Store

_CLOCK_MARGIN_SECONDS = 2


class CacheInUse(Exception):
    """Raised when no cache file can safely be deleted. The message gives the reason."""


class CacheNeeds:
    """The set of cache files that at least one run in the store needs."""

    def __init__(self, store: Store, paths: Sequence[str]) -> None:
        """`paths` are the cache's files. List them first, so that files written afterward are never deleted."""
        self._cache, self.notes = store.cache, list[str]()
        self._files: set[str] = set()
        self._folders: set[str] = set()
        self._feature_caches: set[str] = set()
        self._hub_texts: list[str] = []
        self._needs_all_hub_files = False
        self._unrecorded_until = 0.0
        for run in store.runs():
            try:
                self._add(run)
            except UserError as error:
                raise CacheInUse(f"{run.id} cannot be read: {str(error).rstrip('.')}") from error
        summaries = [path for path in paths if path.startswith("summaries/") and path.endswith(".json")]
        self._files |= {path for path in summaries if f"index/{self._read_json(path).get('file')}" in self._files}

    def is_needed(self, path: str) -> bool:
        """Return whether any run needs this file, given its path relative to the cache."""
        folder, _, name = path.rpartition("/")
        if path.startswith("hub/"):
            repository = path.split("/")[1].removeprefix("models--").replace("--", "/")
            return self._needs_all_hub_files or any(repository in text for text in self._hub_texts)
        if (
            path in self._files
            or folder in self._folders
            or (folder in self._feature_caches and name.startswith("variant-"))
        ):
            return True
        with contextlib.suppress(FileNotFoundError):
            return bool(self._unrecorded_until) and (self._cache / path).modified() <= self._unrecorded_until
        return False

    def _add(self, run: Run) -> None:
        attempt = run.latest()
        launcher = (attempt.record["job"] or {}).get("on", "local")
        # A queued job sends no heartbeat, so it can look lost and still start later.
        may_start = not attempt.has_concluded() and (attempt.health().live or launcher != "local")
        if attempt.is_script:
            # A script uses no cached features, but may download any repository to launch.hub_cache.
            self._needs_all_hub_files |= bool(attempt.record["spec"]["manifest"]["launch"].get("hub_cache"))
            return
        if may_start and not attempt.read("cache"):
            raise CacheInUse(f"{run.id} has not opened its data yet. Try again once it is training, or stop it")
        self._add_hub_names(run, is_starting=may_start)
        if index := run.last_written("index").get("file"):
            self._add_index(index)
        if usage := run.last_written("cache"):
            self._add_features(usage)
        elif index:
            files = (each.folder / name for each in run.attempts() for name in ("attempt.json", "status.json"))
            ended = max(file.modified() for file in files if file.exists())
            self._unrecorded_until = max(self._unrecorded_until, ended + _CLOCK_MARGIN_SECONDS)
            self.notes.append(f"{run.id} has no record of its cache entries, so all older entries are kept.")

    def _add_hub_names(self, run: Run, *, is_starting: bool) -> None:
        """Collect the JSON text in which the run's Hugging Face repositories are named.

        A checkpoint pins every repository that the run has used. Until the first checkpoint, a recipe may download any
        repository, so all of them are kept.
        """
        self._hub_texts.append(json.dumps(run.latest().record["spec"]))
        checkpoints = run.checkpoints.committed()
        self._needs_all_hub_files |= is_starting and not checkpoints
        for checkpoint in checkpoints:
            with contextlib.suppress(CorruptCheckpoint):
                self._hub_texts.append(json.dumps(checkpoint.state()))
                break

    def _add_index(self, file: str) -> None:
        sources = self._read_json(sources_path := f"sources/{file}.json")
        self._files |= {f"index/{file}", sources_path}
        self._folders |= {f"digests/{name}" for name in sources.get("digests", [])}
        for record_path in (f"shards/{key}.json" for key in sources.get("shards", [])):
            self._files |= {record_path, f"shards/{self._read_json(record_path).get('file')}"}

    def _add_features(self, usage: dict[str, Any]) -> None:
        feature_caches = {encoder: f"features/{name}" for encoder, name in usage["features"].items()}
        self._feature_caches |= {*feature_caches.values()}
        if not (plan := usage["plan"] and self._read_json(record_path := f"plans/{usage['plan']}")):
            # Encoding is in progress or was interrupted, so keep the whole folders.
            self._folders |= {*feature_caches.values(), *([] if usage["plan"] else ["plans"])}
            return
        self._files |= {record_path, *(f"plans/{name}" for name in plan["files"].values())}
        for encoder, feature_cache in feature_caches.items():
            self._files |= {
                f"{feature_cache}/{name}{end}" for name in plan["segments"][encoder] for end in (".bin", ".npy")
            }

    def _read_json(self, path: str) -> dict[str, Any]:
        """Return a JSON file from the cache, or an empty dict if it is missing or corrupt."""
        with contextlib.suppress(ValueError):
            return (self._cache / path).read_json() or {}
        return {}
