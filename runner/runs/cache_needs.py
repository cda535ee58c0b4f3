"""Which files of the store's cache its runs need, to go on without hashing or encoding their data again."""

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


class InUse(Exception):
    """No part of the cache can be ruled out. The message says why."""


class CacheNeeds:
    def __init__(self, store: Store, paths: Sequence[str]) -> None:
        """`paths` are the cache's files, listed before this."""
        self._cache, self.notes = store.cache, list[str]()
        self._files: set[str] = set()
        self._folders: set[str] = set()
        self._feature_caches: set[str] = set()
        self._hub_texts: list[str] = []
        self._all_of_the_hub = False
        self._unrecorded_until = 0.0
        for run in store.runs():
            try:
                self._add(run)
            except UserError as error:
                raise InUse(f"{run.id} cannot be read: {str(error).rstrip('.')}") from error
        summaries = [path for path in paths if path.startswith("summaries/") and path.endswith(".json")]
        self._files |= {path for path in summaries if f"index/{self._memo(path).get('file')}" in self._files}

    def holds(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        if path.startswith("hub/"):
            repository = path.split("/")[1].removeprefix("models--").replace("--", "/")
            return self._all_of_the_hub or any(repository in text for text in self._hub_texts)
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
        # A queued job sends no heartbeat, so it looks lost.
        may_start = not attempt.has_concluded() and (attempt.health().live or launcher != "local")
        if may_start and not attempt.read("cache"):
            raise InUse(f"{run.id} has yet to open its data. Try again once it trains, or stop it")
        self._add_hub_names(run, is_starting=may_start)
        if index := run.last_written("index").get("file"):
            self._add_index(index)
        if use := run.last_written("cache"):
            self._add_features(use)
        elif index:
            files = (each.folder / name for each in run.attempts() for name in ("attempt.json", "status.json"))
            ended = max(file.modified() for file in files if file.exists())
            self._unrecorded_until = max(self._unrecorded_until, ended + _CLOCK_MARGIN_SECONDS)
            self.notes.append(f"{run.id} has no record of its cache entries, so all from before its end are kept.")

    def _add_hub_names(self, run: Run, *, is_starting: bool) -> None:
        """A checkpoint pins every repository that the run has used. Before the first, a recipe may fetch any."""
        self._hub_texts.append(json.dumps(run.latest().record["spec"]))
        checkpoints = run.checkpoints.committed()
        self._all_of_the_hub |= is_starting and not checkpoints
        for checkpoint in checkpoints:
            with contextlib.suppress(CorruptCheckpoint):
                self._hub_texts.append(json.dumps(checkpoint.state()))
                break

    def _add_index(self, file: str) -> None:
        sources = self._memo(own := f"sources/{file}.json")
        self._files |= {f"index/{file}", own}
        self._folders |= {f"digests/{name}" for name in sources.get("digests", [])}
        for memo in (f"shards/{key}.json" for key in sources.get("shards", [])):
            self._files |= {memo, f"shards/{self._memo(memo).get('file')}"}

    def _add_features(self, use: dict[str, Any]) -> None:
        feature_caches = {encoder: f"features/{name}" for encoder, name in use["features"].items()}
        self._feature_caches |= {*feature_caches.values()}
        if not (plan := use["plan"] and self._memo(memo := f"plans/{use['plan']}")):
            # Its encoding is under way, or was interrupted.
            self._folders |= {*feature_caches.values(), *([] if use["plan"] else ["plans"])}
            return
        self._files |= {memo, *(f"plans/{name}" for name in plan["files"].values())}
        for encoder, feature_cache in feature_caches.items():
            self._files |= {
                f"{feature_cache}/{name}{end}" for name in plan["segments"][encoder] for end in (".bin", ".npy")
            }

    def _memo(self, path: str) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            return (self._cache / path).read_json() or {}
        return {}
