"""Checks that a store can do what runs rely on: replace a file whole, and create one exclusively."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator

from runner.errors import RunnerError, UserError
from runner.remote import StoreError
from runner.storage import Location

_FOR_A_BUCKET = (
    "If it is a mounted bucket, give the bucket's own URI, as in --runs s3://BUCKET/runs. "
    "Otherwise choose a local disk or NFS with --runs."
)


def require_usable(store: Location, *, thorough: bool = False) -> None:
    """Raises UserError with the remedy. Only `thorough` spends requests on an object store's exclusive creation."""
    probe = store / f".{secrets.token_hex(8)}.tmp"
    try:
        with _explained(store, "cannot be written", "Check its permissions or keys, or choose another with --runs."):
            if store.is_local:
                _write_plainly(probe)
            else:
                probe.write(b"")
        if store.is_local:
            with _explained(store, "cannot rename files", _FOR_A_BUCKET):
                probe.write(b"", durable=True)
        if store.is_local or thorough:
            with _explained(store, f"cannot {'make hard links' if store.is_local else 'create files'}", _FOR_A_BUCKET):
                probe.remove()
                if not probe.create_json(1) or probe.create_json(2):
                    raise UserError(
                        f"{store} lets two writers create one file. Use a disk, or S3 with conditional writes."
                    )
    finally:
        with contextlib.suppress(OSError):
            probe.remove()


def _write_plainly(file: Location) -> None:
    os.makedirs(file.parent.uri, exist_ok=True)
    with open(file.uri, "wb") as stream:
        stream.write(b"0")


@contextlib.contextmanager
def _explained(store: Location, fault: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunnerError(f"The run store {store} is full: {error.strerror}. runner gc frees space.") from error
        raise UserError(f"The run store {store} {fault}: {error.strerror or error}. {remedy}") from error
