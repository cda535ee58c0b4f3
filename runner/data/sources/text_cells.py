"""Converts a record's field to a cell of normalized text, verbatim text or JSON."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from runner.data.sources.records import MAX_JSON_BYTES, MAX_TEXT, JsonNumber, parse_json
from runner.plugin.records import UnusableRecord
from runner.storage import Location

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\ud800-\udfff]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class JsonCell(NamedTuple):
    """A JSON value, serialized in the same way whichever layout it came from."""

    text: str


def text_cell(value: Any, name: str, strip: Sequence[re.Pattern[str]]) -> str:
    """Return the field as text, with the `strip` patterns removed and its whitespace and Unicode normalized."""
    text = _string(value, name)
    if len(text) > MAX_TEXT:
        raise UnusableRecord(f' has more than {MAX_TEXT:,} characters in "{name}"')
    if _CONTROL.search(text):
        raise UnusableRecord(" holds control characters")
    for pattern in strip:
        text = pattern.sub("", text)
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
    return unicodedata.normalize("NFC", text.strip())


def verbatim_cell(value: Any, name: str, strip: Sequence[re.Pattern[str]]) -> str:
    """Return the field as text, unchanged except that the `strip` patterns are removed."""
    text = _validated(_string(value, name), name)
    for pattern in strip:
        text = pattern.sub("", text)
    return text


def json_cell(value: Any, name: str) -> JsonCell:
    """Return the field as JSON. A string is parsed, since that is the only way for a table to hold JSON."""
    try:
        if isinstance(value, str):
            value = parse_json(_validated(value, name).encode())
        return JsonCell(_validated(json.dumps(_with_numbers(value), ensure_ascii=False, separators=(",", ":")), name))
    except (ValueError, TypeError, RecursionError) as error:
        raise UnusableRecord(f' has no JSON in "{name}" ({str(error)[:100]})') from None


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return [_with_numbers(entry) for entry in value]
    return json.loads(value) if isinstance(value, JsonNumber) else value


def _string(value: Any, name: str) -> str:
    if isinstance(value, list | tuple | bytes | Location):
        raise UnusableRecord(f' has no text in "{name}", but a list or a file')
    return str(value).lower() if isinstance(value, bool) else str(value)


def _validated(text: str, name: str) -> str:
    if len(text) > MAX_JSON_BYTES:
        raise UnusableRecord(f' has more than {MAX_JSON_BYTES:,} characters in "{name}"')
    if _SURROGATE.search(text):
        raise UnusableRecord(f' has text in "{name}" that is not valid Unicode')
    return text
