"""Helpers for the wording of messages about the data."""


def pluralize(count: int, noun: str) -> str:
    """Return the count with its noun, as in "1 row" or "2 rows"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
