"""A manifest's sources, ready to be read, and the check that a launch makes of them before anything starts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from runner.data.sources.roles import Roles
from runner.data.sources.tally import Tally
from runner.errors import UserError, listing
from runner.plugin import Column, DataSource, SourcePart


class Reading(NamedTuple):
    table: str
    validation: bool
    roles: Roles
    parts: list[SourcePart]


def readings(spec: DataSource, columns: Mapping[str, Column]) -> list[Reading]:
    found = []
    for table, stated in spec.sources().items():
        variants = {"uri": (source := stated.model_copy(update={"reader_version": spec.reader_version}))}
        if source.validation:
            own = {"uri": source.validation, "files": None, "folder_repeats": False}
            variants["validation"] = source.model_copy(update=own)
        for key, variant in variants.items():
            try:
                roles = Roles(table, variant, columns)
                found.append(Reading(table, key == "validation", roles, variant.parts()))
            except UserError as error:
                raise UserError(f"{table}.{key}: {error}") from error
    return found


def look_over(spec: DataSource, columns: Mapping[str, Column]) -> None:
    """Read the tables, but no media. Shards are only listed: they may be far more than this machine should fetch."""
    whole, rows, complete = Tally(), 0, True
    for source in readings(spec, columns):
        if any(part.stamp for part in source.parts):
            complete = False
            continue
        tally = Tally()
        for part in source.parts:
            own = Tally()
            rows += sum(1 for _ in source.roles.rows(part, own))
            tally.add(own)
        source.roles.require_fields(tally)
        whole.add(tally)
    usable, unused = rows if complete else None, unused_files(whole.ignored_files, whole.ignored, columns)
    require_few_unusable(spec, usable, whole.unusable, whole.problems, whole.filtered, unused=unused)


def unused_files(names: Sequence[str], count: int, columns: Mapping[str, Column]) -> str:
    """What follows "has no rows", where the data has files that make none."""
    more = [f"... and {count - 5} more"] if count > 5 else []
    advice = other_media_advice(names, columns)
    return f"\nThese files are not used:\n{listing([*names[:5], *more], 6)}{advice}" if names else ""


def other_media_advice(reasons: Iterable[str], columns: Mapping[str, Column]) -> str:
    if not any("but this model reads" in reason for reason in reasons):
        return ""
    own = "".join(f" {column.other_media}" for column in columns.values() if column.other_media)
    return f"\nGive it data of that kind, or take a recipe that reads these files: runner new --help lists them.{own}"


def require_few_unusable(
    spec: DataSource,
    usable: int | None,
    unusable: int,
    problems: list[str],
    filtered: Mapping[str, int],
    most: int = 50,
    unused: str = "",
) -> None:
    if unusable > spec.max_unreadable or (unusable and usable == 0):
        more = [f"... and {unusable - most} more; runner check --data lists them"] if unusable > most else []
        uncaptioned = any(problem.endswith('has no "text"') for problem in problems)
        hint = " To give one caption to all rows that have none, set data.caption." * uncaptioned
        raise UserError(
            f"{unusable} rows of {spec.uri} cannot be used:\n{listing([*problems[:most], *more], most + 1)}\n"
            f"Fix or remove them, or allow for them with data.max_unreadable.{hint}"
        )
    if usable == 0:
        reasons = "".join(f"\n  {reason}: {count} rows" for reason, count in filtered.items())
        raise UserError(f"{spec.uri} has no rows{' left:' if filtered else '.'}{reasons}{unused}")
