"""Evaluates the conditions of `data.filters`."""

from __future__ import annotations

import math
import re

from runner.plugin.config.data import Filter
from runner.plugin.records import UnusableRecord

_LATIN = re.compile("[A-Za-z]")


def passes(rule: Filter, text: str, divisor: str, longest: int) -> bool:
    """Whether a cell's text meets every condition of the rule.

    `divisor` is the cell of `rule.per`, if any, and `longest` is the default of `rule.max_length`.
    """
    if (rule.min is not None or rule.max is not None) and (divisor or not rule.per):
        try:
            number = float(text) / float(divisor or 1)
        except (ValueError, ZeroDivisionError):
            found = f"{text[:40]} / {divisor[:40]}" if rule.per else text[:40]
            raise UnusableRecord(
                f' has "{found}" in "{rule.column}", which is not a number written with a decimal point'
            ) from None
        lowest, highest = -math.inf if rule.min is None else rule.min, math.inf if rule.max is None else rule.max
        if number < lowest or number > highest:
            return False
    return (
        (rule.min_length or 0) <= len(text) <= (longest if rule.max_length is None else rule.max_length)
        and (rule.one_of is None or text in rule.one_of)
        and text not in (rule.none_of or ())
        and (rule.matches is None or re.search(rule.matches, text) is not None)
        and (rule.lacks is None or re.search(rule.lacks, text) is None)
        and (rule.min_latin is None or len(_LATIN.findall(text)) > rule.min_latin * len("".join(text.split())))
    )
