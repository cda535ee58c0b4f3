"""Statistics on the records that a scan of a source did not turn into rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class Tally:
    """Counts the unusable, filtered and ignored records of a scan, and keeps messages about them.

    It is cached as JSON with these attribute names, which `stored` restores.
    """

    MOST_LISTED = 100_000

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        self.problems: list[str] = []
        self.unusable = 0
        self.missing_files = False
        self.filtered: dict[str, int] = {}
        self.fields: list[str] = []
        """The field names that were seen: all that the model asks for, and some of the others for suggestions."""
        self.ignored = 0
        self.ignored_files: list[str] = []
        """The files that belong to no row, each with the reason. They are reported, but are not an error."""
        self.noted: dict[str, int] = {}
        """The number of records with each note."""
        vars(self).update(stored or {})

    def add(self, other: Tally) -> None:
        """Merge another scan's statistics into these."""
        self.problems += other.problems[: self.MOST_LISTED - len(self.problems)]
        self.ignored_files += other.ignored_files[: self.MOST_LISTED - len(self.ignored_files)]
        self.unusable += other.unusable
        self.ignored += other.ignored
        for counts, other_counts in ((self.filtered, other.filtered), (self.noted, other.noted)):
            counts |= {name: counts.get(name, 0) + count for name, count in other_counts.items()}
        self.fields = sorted({*self.fields, *other.fields})

    def ignore(self, line: str) -> None:
        self.ignored += 1
        self.ignored_files += [line][: self.MOST_LISTED - len(self.ignored_files)]

    def note(self, note: str) -> None:
        self.noted[note] = self.noted.get(note, 0) + 1
