"""Exit codes, errors that are shown without a traceback, and helpers for their messages."""

from __future__ import annotations

import difflib
import errno
from collections.abc import Iterable, Sequence
from enum import IntEnum


class Exit(IntEnum):
    """Exit codes of the commands and the workers. `STOPPED` means that the run can be resumed."""

    FINISHED = 0
    FAILED = 1
    BAD_INPUT = 2
    STOPPED = 75


class RunnerError(Exception):
    """An expected failure, which is printed without a traceback and is not retried.

    Its message should tell the user everything they need to know.
    """

    exit_code = Exit.FAILED


class UserError(RunnerError):
    """An error in a manifest, a command line or the data."""

    exit_code = Exit.BAD_INPUT


def exit_code_of(error: RunnerError | OSError) -> Exit:
    """Return `BAD_INPUT` for a user error or a wrong or forbidden path, and `FAILED` for a full disk, an outage or any
    other failure.
    """
    if isinstance(error, RunnerError):
        return error.exit_code
    path_errors = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
    return Exit.BAD_INPUT if isinstance(error, path_errors) or error.errno == errno.EROFS else Exit.FAILED


def listing(lines: Sequence[str], most: int = 50) -> str:
    """Format `lines` as an indented list, truncated to `most` so that a long list does not flood the terminal."""
    more = [f"... and {len(lines) - most} more"] if len(lines) > most else []
    return "\n".join(f"  {line}" for line in [*lines[:most], *more])


def suggest(found: str, known: Iterable[str], label: str = "Choose from") -> str:
    """Return a hint for a misspelled name: the closest match in `known`, or else `label` and the known names."""
    names = sorted(known)
    if near := difflib.get_close_matches(found[:200].lower(), names, n=1, cutoff=0.7):
        return f'Did you mean "{near[0]}"?'
    return f"{label}: {', '.join(names[:30]) or '(none)'}{', ...' if len(names) > 30 else ''}."


class Skipped(Exception):
    """Raised for a valid row that the settings exclude. Skipped rows are counted and reported by reason."""


class Unreadable(Exception):
    """Raised for a row that cannot be read or used. It stops the run unless `data.max_unreadable` allows it."""


class EncoderOverflow(UserError, Unreadable):
    """Raised when an encoder produces NaN or infinite features from a valid row.

    It stops the run, except under `data.reader_version = 1`, which treats the row as unreadable.
    """
