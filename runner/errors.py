"""Errors that are shown without a traceback, and the exit codes."""

from __future__ import annotations

import difflib
import errno
from collections.abc import Iterable, Sequence
from enum import IntEnum


class Exit(IntEnum):
    FINISHED = 0
    FAILED = 1
    BAD_INPUT = 2
    STOPPED = 75


class RunnerError(Exception):
    """A failure whose message says all that the user needs. Trying again would not help."""

    exit_code = Exit.FAILED


class UserError(RunnerError):
    """A mistake in a manifest, a command or the data."""

    exit_code = Exit.BAD_INPUT


def exit_code_of(error: RunnerError | OSError) -> Exit:
    """A path that is wrong or forbidden is bad input. A full disk or an outage is a failure."""
    if isinstance(error, RunnerError):
        return error.exit_code
    wrong_place = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
    return Exit.BAD_INPUT if isinstance(error, wrong_place) or error.errno == errno.EROFS else Exit.FAILED


def listing(lines: Sequence[str], most: int = 50) -> str:
    """Indented lines, cut so that a million bad files do not flood the terminal."""
    more = [f"... and {len(lines) - most} more"] if len(lines) > most else []
    return "\n".join(f"  {line}" for line in [*lines[:most], *more])


def suggest(found: str, known: Iterable[str], label: str = "Choose from") -> str:
    """The nearest known name if there is a near one, else the names."""
    names = sorted(known)
    if near := difflib.get_close_matches(found[:200].lower(), names, n=1, cutoff=0.7):
        return f'Did you mean "{near[0]}"?'
    return f"{label}: {', '.join(names[:30]) or '(none)'}{', ...' if len(names) > 30 else ''}."


class Skipped(Exception):
    """A valid row that the settings exclude. Such rows are counted and named by reason."""


class Unreadable(Exception):
    """A row that cannot be used. It stops the run unless `data.max_unreadable` allows it."""


class EncoderOverflow(UserError, Unreadable):
    """Features that are not finite, through the encoder's fault. Only reader version 1 leaves such a row out."""
