"""Checks that a run store supports atomic replacement and exclusive creation of files."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator

from runner.errors import RunnerError, UserError
from runner.remote import StoreError
from runner.storage import Location

_MOUNTED_BUCKET_HINT = (
    "If it is a mounted bucket, give the bucket's own URI, as in --runs s3://BUCKET/runs. "
    "Otherwise choose a local disk or NFS with --runs."
)


def require_usable(store: Location, *, thorough: bool = False) -> None:
    """Raise `UserError`, with a suggested fix, if runs cannot be kept in `store`.

    On an object store, testing exclusive creation costs extra requests, so it is done only if `thorough` is set.
    """
    probe = store / f".{secrets.token_hex(8)}.tmp"
    try:
        with _explain_os_error(
            store, "cannot be written", "Check its permissions or keys, or choose another with --runs."
        ):
            if store.is_local:
                _write_in_place(probe)
            else:
                probe.write(b"")
        if store.is_local:
            with _explain_os_error(store, "cannot rename files", _MOUNTED_BUCKET_HINT):
                probe.write(b"", durable=True)
        if store.is_local or thorough:
            with _explain_os_error(
                store, f"cannot {'make hard links' if store.is_local else 'create files'}", _MOUNTED_BUCKET_HINT
            ):
                probe.remove()
                if not probe.create_json(1) or probe.create_json(2):
                    raise UserError(
                        f"{store} cannot create files exclusively. Use a disk, or S3 with conditional writes."
                    )
    finally:
        with contextlib.suppress(OSError):
            probe.remove()


def _write_in_place(file: Location) -> None:
    """Write a file in place, to test write access separately from renaming."""
    os.makedirs(file.parent.uri, exist_ok=True)
    with open(file.uri, "wb") as stream:
        stream.write(b"0")


@contextlib.contextmanager
def _explain_os_error(store: Location, problem: str, hint: str) -> Iterator[None]:
    """Convert an `OSError` into an error that names the problem and how to fix it."""
    try:
        yield
    except StoreError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunnerError(f"The run store {store} is full: {error.strerror}. Free space with: runner gc") from error
        raise UserError(f"The run store {store} {problem}: {error.strerror or error}. {hint}") from error
