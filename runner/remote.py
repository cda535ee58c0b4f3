"""An object store's file system, which waits out an outage once the store has answered at all.

Each library retries for seconds only, and then raises errors of its own. Here they all become `StoreError`.
"""

from __future__ import annotations

import errno
import os
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from runner.credentials import PLACEHOLDER, reveal
from runner.errors import UserError

PATIENCE_SECONDS = 300
_ANSWERS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_OPENED: dict[tuple[int, str], Any] = {}
"""A forked loader process must not finalise these. That would take their sockets out of the epoll set that it shares
with its rank, which would then wait for ever for the store's answers."""


class StoreError(OSError):
    pass


class _Bucket:
    """Or container."""

    def __init__(self, root: str) -> None:
        self._root, self._has_answered, self._away = root, False, False

    def call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        deadline, pause = None, 0.25
        while True:
            try:
                result = _with_credentials(method, arguments, keywords)
                self._has_answered, self._away = True, False
                return result
            except Exception as error:
                if (status := _status_of(error)) in (401, 403):
                    said = _concealed(str(error), arguments).strip().splitlines()[0]
                    raise PermissionError(
                        f"{self._root} refuses access (HTTP {status}): {said}. Check your credentials."
                    ) from error
                if isinstance(error, ValueError) and type(error).__module__.startswith("huggingface_hub"):
                    said = str(error).strip().rstrip(".")
                    raise UserError(f"{said}. A data set on the hub is hf://datasets/OWNER/NAME.") from error
                if not _may_pass(error):
                    self._has_answered |= isinstance(error, FileNotFoundError)
                    raise
                said = _concealed(str(error), arguments).rstrip(".") or type(error).__name__
                reason = f"The store {self._root} fails: {said}."
                deadline = deadline or time.monotonic() + PATIENCE_SECONDS
                if not self._has_answered or time.monotonic() > deadline:
                    # Each later call should not wait as long again.
                    self._has_answered = False
                    raise StoreError(reason) from error
                if not self._away:
                    self._away = True
                    print(f"{reason} Trying again for {PATIENCE_SECONDS // 60} minutes.", file=sys.stderr)
            time.sleep(pause := min(2 * pause, 4))


def _with_credentials(method: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Only the request itself sees a URL's credentials. What comes back has the placeholders again."""
    if not (names := _placeholders(arguments)):
        return method(*arguments, **keywords)
    if missing := [name for name in names if name not in os.environ]:
        raise PermissionError(f"A URL needs the credential that it was given with. Export it as {missing[0]}.")
    try:
        return _concealed(method(*reveal([*arguments]), **keywords), arguments)
    except OSError as error:
        error.args = tuple(_concealed([*error.args], arguments))
        raise


def _placeholders(arguments: tuple[Any, ...]) -> list[str]:
    return [name for argument in arguments if isinstance(argument, str) for name in PLACEHOLDER.findall(argument)]


def _concealed(value: Any, arguments: tuple[Any, ...]) -> Any:
    if isinstance(value, list):
        return [_concealed(entry, arguments) for entry in value]
    if isinstance(value, dict):
        return {_concealed(key, arguments): _concealed(entry, arguments) for key, entry in value.items()}
    for name in _placeholders(arguments) if isinstance(value, str) else ():
        secret = os.environ[name]
        value = value.replace(f"//{secret}@", f"//{name}@").replace(f"={secret}", f"={name}")
    return value


def _status_of(error: BaseException) -> int | None:
    """The HTTP status, as aiohttp and the hub's client give it. fsspec turns some of those into "not found"."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return status or (_status_of(error.__cause__) if error.__cause__ else None)


def _may_pass(error: Exception) -> bool:
    if isinstance(error, OSError):
        # s3fs gives EINVAL for a request that the server refuses, such as the loser's of two creations.
        return not isinstance(error, _ANSWERS) and error.errno != errno.EINVAL
    return type(error).__module__ != "builtins"


class Persistent:
    """Stands for a file system or an open file, and makes its calls through the bucket."""

    def __init__(self, target: Any, bucket: _Bucket) -> None:
        self._target, self._bucket = target, bucket

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if name == "open":
            return lambda *arguments: Persistent(self._bucket.call(found, *arguments), self._bucket)
        return partial(self._bucket.call, found) if callable(found) and name in _REQUESTS else found


_REQUESTS = frozenset(
    ("exists", "ls", "find", "size", "modified", "cat_file", "get_file", "pipe_file", "put_file", "rm", "rm_file")
) | {"read", "readinto", "cp_file", "ukey", "info", "isfile", "isdir", "cat", "glob"}
_bucket_at = cache(_Bucket)


def file_system(uri: str) -> Any:
    import fsspec

    root = "/".join(uri.split("/")[:3])
    try:
        kind = fsspec.get_filesystem_class(uri.partition("://")[0])
        # Azure's account is part of the root. Other processes write here too, so a remembered listing would be wrong.
        opened = kind(**kind._get_kwargs_from_urls(root), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {uri}: {error}") from error
    # One file system serves many buckets, and an outage is one bucket's.
    return _OPENED.setdefault((id(opened), root), Persistent(opened, _bucket_at(root)))
