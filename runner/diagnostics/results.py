"""The outcome of a check."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Result(NamedTuple):
    """One line of the output of `runner doctor --train`."""

    verdict: Literal["ok", "WRONG", "skipped"]
    text: str

    @classmethod
    def of(cls, passed: bool, text: str) -> Result:
        return cls("ok" if passed else "WRONG", text)

    def __str__(self) -> str:
        return f"{self.verdict:7} {self.text}"
