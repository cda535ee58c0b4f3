"""What became of a source's records, apart from the rows that they gave."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Tally:
    MOST_LISTED = 100_000

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        self.problems: list[str] = []
        self.unusable = 0
        self.missing_files = False
        self.filtered: dict[str, int] = {}
        self.fields: list[str] = []
        """Some of the names that were seen, and all of those that were wanted."""
        self.ignored = 0
        self.ignored_files: list[str] = []
        """Each with its reason. They make no row, and stop nothing."""
        self.noted: dict[str, int] = {}
        """How many records have each note."""
        vars(self).update(stored or {})

    def add(self, other: Tally) -> None:
        self.problems += other.problems[: self.MOST_LISTED - len(self.problems)]
        self.ignored_files += other.ignored_files[: self.MOST_LISTED - len(self.ignored_files)]
        self.unusable += other.unusable
        self.ignored += other.ignored
        for own, others in ((self.filtered, other.filtered), (self.noted, other.noted)):
            own |= {name: own.get(name, 0) + count for name, count in others.items()}
        self.fields = sorted({*self.fields, *other.fields})

    def ignore(self, line: str) -> None:
        self.ignored += 1
        self.ignored_files += [line][: self.MOST_LISTED - len(self.ignored_files)]

    def note(self, note: str) -> None:
        self.noted[note] = self.noted.get(note, 0) + 1
