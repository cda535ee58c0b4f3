"""Opens a manifest's data sources, and checks them before a launch starts anything."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from runner.data.messages import pluralize
from runner.data.sources.roles import RoleMapper
from runner.data.sources.tally import Tally
from runner.errors import UserError, listing
from runner.plugin import Column, DataSource, SourcePart


class SourceReader(NamedTuple):
    """One source of the manifest, or its validation data, ready to be read."""

    table: str
    """The source's manifest table, such as "data" or "data.mix.NAME"."""
    validation: bool
    roles: RoleMapper
    parts: list[SourcePart]


def readings(spec: DataSource, columns: Mapping[str, Column]) -> list[SourceReader]:
    """Return a reader for each source in the manifest, and one more for each source that has `validation` data."""
    readers = []
    for table, configured in spec.sources().items():
        variants = {"uri": (source := configured.model_copy(update={"reader_version": spec.reader_version}))}
        if source.validation:
            overrides: dict[str, object] = {"uri": source.validation, "files": None, "folder_repeats": False}
            overrides |= {"num_repeats": 1} if spec.reader_version > 2 else {}
            variants["validation"] = source.model_copy(update=overrides)
        for key, variant in variants.items():
            try:
                roles = RoleMapper(table, variant, columns)
                readers.append(SourceReader(table, key == "validation", roles, variant.parts()))
            except UserError as error:
                raise UserError(f"{table}.{key}: {error}") from error
    return readers


def look_over(spec: DataSource, columns: Mapping[str, Column]) -> None:
    """Check the data's tables without reading any media, and raise `UserError` if they cannot be used.

    Shards are only listed, since they may be far larger than the submitting machine should download.
    """
    total_stats, rows, complete = Tally(), 0, True
    for source in readings(spec, columns):
        if any(part.stamp for part in source.parts):
            complete = False
            continue
        stats = Tally()
        for part in source.parts:
            part_stats = Tally()
            rows += sum(1 for _ in source.roles.rows(part, part_stats))
            stats.add(part_stats)
        source.roles.require_fields(stats)
        total_stats.add(stats)
    usable = rows if complete else None
    unused = describe_unused_files(total_stats.ignored_files, total_stats.ignored, columns)
    check_usable_rows(spec, usable, total_stats.unusable, total_stats.problems, total_stats.filtered, unused=unused)


def describe_unused_files(names: Sequence[str], count: int, columns: Mapping[str, Column]) -> str:
    """Return the text to append to "has no rows" if the data has files that belong to no row."""
    more = [f"... and {count - 5} more"] if count > 5 else []
    hint = wrong_media_hint(names, columns)
    return f"\nThese files are not used:\n{listing([*names[:5], *more], 6)}{hint}" if names else ""


def wrong_media_hint(reasons: Iterable[str], columns: Mapping[str, Column]) -> str:
    """Return a hint if any of the reasons is that the data has the wrong kind of media, or else an empty string."""
    if not any("but this model reads" in reason for reason in reasons):
        return ""
    hints = "".join(f" {column.other_media}" for column in columns.values() if column.other_media)
    return f"\nUse data of that kind, or a recipe that reads these files: runner new --help lists them.{hints}"


def check_usable_rows(
    spec: DataSource,
    usable: int | None,
    unusable: int,
    problems: list[str],
    filtered: Mapping[str, int],
    max_listed: int = 50,
    unused: str = "",
) -> None:
    """Raise `UserError` if more than `data.max_unreadable` rows are unusable, or if no row is usable.

    `usable` is None if the number is not known yet.
    """
    if unusable > spec.max_unreadable or (unusable and usable == 0):
        more = (
            [f"... and {unusable - max_listed} more; runner check --data lists them"] if unusable > max_listed else []
        )
        uncaptioned = any(problem.endswith('has no "text"') for problem in problems)
        hint = " To give one caption to all rows that have none, set data.caption." * uncaptioned
        raise UserError(
            f"{pluralize(unusable, 'row')} of {spec.uri} cannot be used:\n"
            f"{listing([*problems[:max_listed], *more], max_listed + 1)}\n"
            f"Fix or remove them, or allow for them with data.max_unreadable.{hint}"
        )
    if usable == 0:
        reasons = "".join(f"\n  {reason}: {pluralize(count, 'row')}" for reason, count in filtered.items())
        raise UserError(f"{spec.uri} has no rows{' left:' if filtered else '.'}{reasons}{unused}")
