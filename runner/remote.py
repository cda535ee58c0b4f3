"""fsspec file systems for object stores, with retries that outlast an outage.

The client libraries retry for a few seconds only, and each raises its own exception types. Here, once a store has
answered at least one request, transient errors are retried for minutes and then raised as `StoreError`.
"""

from __future__ import annotations

import errno
import inspect
import os
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from runner.credentials import PLACEHOLDER, reveal
from runner.errors import UserError

RETRY_SECONDS = 300
"""How long a failing request is retried."""
_DEFINITIVE_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
"""Errors that are the store's answer to a request, so that retrying would not help."""
S3_SCHEMES = ("s3://", "s3a://")
_MIN_STREAMED_BYTES = 1 << 20
_OPENED: dict[tuple[int, str], Any] = {}
"""Keeps every opened file system alive, so that a forked data loader worker never finalizes one.

Finalizing would remove its sockets from the epoll set that the worker shares with its parent rank, which would then
wait forever for the store's responses.
"""


class StoreError(OSError):
    """An object store is unreachable, or has kept failing for longer than the retry period."""


class _Bucket:
    """The retry state of one bucket or Azure container."""

    def __init__(self, root: str) -> None:
        self._root, self._has_answered, self._in_outage = root, False, False

    def call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call a file system method, retrying transient errors with exponential backoff."""
        deadline, pause = None, 0.25
        while True:
            try:
                result = _with_credentials(method, arguments, keywords)
                self._has_answered, self._in_outage = True, False
                return result
            except Exception as error:
                if (status := _http_status(error)) in (401, 403):
                    detail = _redacted(str(error), arguments).strip().splitlines()[0]
                    raise PermissionError(
                        f"{self._root} refuses access (HTTP {status}): {detail}. Check your credentials."
                    ) from error
                if isinstance(error, ValueError) and type(error).__module__.startswith("huggingface_hub"):
                    detail = str(error).strip().rstrip(".")
                    raise UserError(f"{detail}. The URI of a Hub dataset is hf://datasets/OWNER/NAME.") from error
                if not _is_transient(error):
                    self._has_answered |= isinstance(error, FileNotFoundError)
                    raise
                detail = _redacted(str(error), arguments).rstrip(".") or type(error).__name__
                reason = f"A request to the store {self._root} failed: {detail}."
                deadline = deadline or time.monotonic() + RETRY_SECONDS
                if not self._has_answered or time.monotonic() > deadline:
                    # Let later calls fail at once, instead of each waiting for the whole retry period.
                    self._has_answered = False
                    raise StoreError(reason) from error
                if not self._in_outage:
                    self._in_outage = True
                    print(f"{reason} Retrying for up to {RETRY_SECONDS // 60} minutes.", file=sys.stderr)
            time.sleep(pause := min(2 * pause, 4))


def _with_credentials(method: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call `method` with the real credentials in its URLs, and redact them again in its result or error."""
    if not (names := _placeholders(arguments)):
        return method(*arguments, **keywords)
    if missing := [name for name in names if name not in os.environ]:
        raise PermissionError(f"The credential of a URL is not stored with the run. Export it as {missing[0]}.")
    try:
        return _redacted(method(*reveal([*arguments]), **keywords), arguments)
    except OSError as error:
        error.args = tuple(_redacted([*error.args], arguments))
        raise


def _placeholders(arguments: tuple[Any, ...]) -> list[str]:
    return [name for argument in arguments if isinstance(argument, str) for name in PLACEHOLDER.findall(argument)]


def _redacted(value: Any, arguments: tuple[Any, ...]) -> Any:
    """Return `value` with the credentials used by `arguments` replaced by their placeholders."""
    if isinstance(value, list):
        return [_redacted(entry, arguments) for entry in value]
    if isinstance(value, dict):
        return {_redacted(key, arguments): _redacted(entry, arguments) for key, entry in value.items()}
    for name in _placeholders(arguments) if isinstance(value, str) else ():
        secret = os.environ[name]
        value = value.replace(f"//{secret}@", f"//{name}@").replace(f"={secret}", f"={name}")
    return value


def _http_status(error: BaseException) -> int | None:
    """Return the HTTP status of an aiohttp or huggingface_hub error, if it has one.

    The error's causes are searched too, because fsspec wraps some HTTP errors in `FileNotFoundError`.
    """
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return status or (_http_status(error.__cause__) if error.__cause__ else None)


def _is_transient(error: Exception) -> bool:
    """Return whether retrying the failed request might succeed."""
    if isinstance(error, OSError):
        # s3fs raises EINVAL when the server rejects a request, such as the losing one of two exclusive creations.
        return not isinstance(error, _DEFINITIVE_ERRORS) and error.errno != errno.EINVAL
    return type(error).__module__ != "builtins"


class RetryingProxy:
    """Wraps a file system or an open file, and routes its network calls through the bucket's retry loop."""

    def __init__(self, target: Any, bucket: _Bucket) -> None:
        self._target, self._bucket = target, bucket

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if name == "open":
            return lambda *arguments: RetryingProxy(self._bucket.call(found, *arguments), self._bucket)
        return partial(self._bucket.call, found) if callable(found) and name in _NETWORK_METHODS else found


_NETWORK_METHODS = frozenset(
    ("exists", "ls", "find", "size", "modified", "cat_file", "get_file", "pipe_file", "put_file", "rm", "rm_file")
) | {"read", "readinto", "cp_file", "ukey", "info", "isfile", "isdir", "cat", "glob"}
_bucket_at = cache(_Bucket)


def upload(uri: str, data: bytes) -> None:
    """Write a remote file, without holding the GIL for a copy of the data if it is on S3.

    Given bytes, s3fs copies each part of a multipart upload, and aiohttp copies the `BytesIO` that botocore makes of
    them. Both would pause the thread that trains. A memoryview is sliced and streamed in place.
    """
    in_place = uri.startswith(S3_SCHEMES) and len(data) >= _MIN_STREAMED_BYTES
    file_system(uri).pipe_file(uri, memoryview(data) if in_place else data)


def download(uri: str) -> bytes:
    """Read a remote file. On S3, a small one takes a single request, and a large one is read in parallel parts.

    Left to itself, s3fs asks for the size of every file first, which doubles the requests for small ones.
    """
    from fsspec.asyn import sync

    fs = file_system(uri)
    splits = uri.startswith(S3_SCHEMES) and "max_concurrency" in inspect.signature(fs._cat_file).parameters
    small = _bucket_at(_root(uri)).call(sync, fs.loop, _get_if_small, fs, uri) if splits else None
    return fs.cat_file(uri) if small is None else small


async def _get_if_small(s3: Any, uri: str) -> bytes | None:
    """Return an object's contents, or None as soon as the response's headers show that s3fs would split it."""
    bucket, key, version = s3.split_path(uri)
    response = await s3._call_s3("get_object", Bucket=bucket, Key=key, **({"VersionId": version} if version else {}))
    try:
        return await response["Body"].read() if response.get("ContentLength", 0) <= s3.default_block_size else None
    finally:
        response["Body"].close()


def _root(uri: str) -> str:
    return "/".join(uri.split("/")[:3])


@cache
def _accept_memoryviews() -> None:
    """Let the botocore sessions that are created from now on take a memoryview as the body of an upload."""
    from botocore.handlers import BUILTIN_HANDLERS

    # The stream is made for each call, because s3fs retries a call with the same arguments and does not rewind them.
    def to_stream(params: dict[str, Any], **_: Any) -> None:
        if isinstance(params.get("Body"), memoryview):
            import pyarrow

            params["Body"] = pyarrow.BufferReader(params["Body"])

    BUILTIN_HANDLERS.extend((f"before-parameter-build.s3.{call}", to_stream) for call in ("PutObject", "UploadPart"))


def file_system(uri: str) -> Any:
    """Return the fsspec file system for a remote URI, wrapped with retries."""
    import fsspec

    root = _root(uri)
    try:
        fs_class = fsspec.get_filesystem_class(uri.partition("://")[0])
        if uri.startswith(S3_SCHEMES):
            _accept_memoryviews()
        # On Azure the root includes the account. The listings cache is off because other processes write to the store
        # too, so a cached listing would be stale.
        opened = fs_class(**fs_class._get_kwargs_from_urls(root), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {uri}: {error}") from error
    # One file system object can serve many buckets, but outages are tracked per bucket.
    return _OPENED.setdefault((id(opened), root), RetryingProxy(opened, _bucket_at(root)))
