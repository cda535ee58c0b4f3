"""Chooses which of many slow test cases CI runs, by commit, so that successive commits cover all of them.

Set TEST_ROTATION to a number to repeat the choice of another commit.
"""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def commit_number(checkout=ROOT):
    """Return a number that grows by one with each commit, or 0 outside a git checkout.

    It depends on neither the clock nor the process, because all xdist workers must collect the same tests.
    """
    if override := os.environ.get("TEST_ROTATION"):
        return int(override)

    def git(*arguments):
        return subprocess.check_output(["git", "-C", checkout, *arguments], text=True, stderr=subprocess.DEVNULL)

    try:
        # A shallow clone has the same length at every commit, so its choice comes from the hash.
        if git("rev-parse", "--is-shallow-repository").strip() == "true":
            return int(git("rev-parse", "HEAD")[:8], 16)
        return int(git("rev-list", "--count", "--first-parent", "HEAD"))
    except (OSError, subprocess.CalledProcessError):
        return 0


def rotate(cases, count, commit):
    """Return `count` of the cases. Any ceil(len(cases) / count) consecutive commits together get all of them.

    The chosen cases are evenly spaced, so cases of similar cost should be neighbors in `cases`.
    """
    return [cases[(commit + position * len(cases) // count) % len(cases)] for position in range(count)]


def marked(cases, in_ci, mark=pytest.mark.full, *, everyday=()):
    """Return the cases as pytest parameters: `everyday` unmarked, `in_ci` with `mark`, and the rest `exhaustive`."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in everyday else mark if case in in_ci else pytest.mark.exhaustive,
        )
        for case in cases
    ]
