"""Splits a long text into segments that the model can speak in one pass."""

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


def split_text(text: str, is_usual: Fits, is_possible: Fits) -> list[str]:
    """Whole sentences are packed into segments of a usual length.

    Only a sentence of an impossible length is split, at its clauses and then at its words. A single word that is
    impossible becomes a segment, for the caller to refuse.
    """
    segments = [""]
    for part in _parts(text, is_possible, (_SENTENCE_END, _CLAUSE_END, _WORD_END)):
        if segments[-1] and not is_usual((segments[-1] + part).strip()):
            segments.append("")
        segments[-1] += part
    return [segment.strip() for segment in segments]


def _parts(text: str, is_possible: Fits, boundaries: tuple[re.Pattern[str], ...]) -> Iterator[str]:
    """With their trailing spaces, so that together they are the text."""
    for part in _split_after(text, boundaries[0]):
        if len(boundaries) == 1 or is_possible(part.strip()):
            yield part
        else:
            yield from _parts(part, is_possible, boundaries[1:])


def _split_after(text: str, boundary: re.Pattern[str]) -> Iterator[str]:
    start = 0
    for match in boundary.finditer(text):
        end = match.end()
        if not (boundary is _SENTENCE_END and _ABBREVIATION.search(text, max(0, end - _LONGEST_ABBREVIATION), end)):
            yield text[start:end]
            start = end
    if start < len(text):
        yield text[start:]
