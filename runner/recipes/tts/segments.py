"""Splits a long text into segments that the model can generate in one pass."""

# ruff: noqa: RUF001

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

_CLOSING = r"[\"'”’»)\]」』]*"
_SENTENCE_END = re.compile(rf"[.!?…؟।]+{_CLOSING}\s+|[。！？]+{_CLOSING}\s*")
_CLAUSE_END = re.compile(rf"[,;:—–،]{_CLOSING}\s+|[，、；：]\s*")
_WORD_END = re.compile(r"\s+")
_ABBREVIATION = re.compile(r"\b(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|vs|[A-Z]|e\.g|i\.e)\.\s+$")
_LONGEST_ABBREVIATION = 8

Fits = Callable[[str], bool]


def split_text(text: str, fits_preferred: Fits, fits_limit: Fits) -> list[str]:
    """Pack whole sentences into segments for as long as `fits_preferred` holds.

    A sentence is split only if it fails `fits_limit`: first at its clauses, then at its words. A single word that still
    fails becomes a segment of its own, which the caller has to reject.
    """
    segments = [""]
    for part in _parts(text, fits_limit, (_SENTENCE_END, _CLAUSE_END, _WORD_END)):
        if segments[-1] and not fits_preferred((segments[-1] + part).strip()):
            segments.append("")
        segments[-1] += part
    return [segment.strip() for segment in segments]


def _parts(text: str, fits_limit: Fits, boundaries: tuple[re.Pattern[str], ...]) -> Iterator[str]:
    """Split at the coarsest boundaries that fit. Parts keep their trailing spaces, so they concatenate to `text`."""
    for part in _split_after(text, boundaries[0]):
        if len(boundaries) == 1 or fits_limit(part.strip()):
            yield part
        else:
            yield from _parts(part, fits_limit, boundaries[1:])


def _split_after(text: str, boundary: re.Pattern[str]) -> Iterator[str]:
    start = 0
    for match in boundary.finditer(text):
        end = match.end()
        if not (boundary is _SENTENCE_END and _ABBREVIATION.search(text, max(0, end - _LONGEST_ABBREVIATION), end)):
            yield text[start:end]
            start = end
    if start < len(text):
        yield text[start:]
