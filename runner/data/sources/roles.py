"""Turns a source's records into rows: applies the filters, then finds a cell for each of the model's roles.

A *role* is the name under which a model reads a column, such as "image" or "text". The user's data may call the column
something else.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from runner.data.sources.file_cells import MissingFile, file_cell
from runner.data.sources.filters import passes
from runner.data.sources.joins import JoinedRows
from runner.data.sources.paths import FileFinder
from runner.data.sources.records import MAX_JSON_BYTES, MAX_TEXT, normalize_name
from runner.data.sources.tally import Tally
from runner.data.sources.text_cells import json_cell, text_cell, verbatim_cell
from runner.errors import UserError, listing, suggest
from runner.media.files import SUFFIXES, decoding_version
from runner.plugin import PRIOR_ROLE, Column, DataSource, ReadOptions, Record, SourcePart
from runner.plugin.records import UnusableRecord
from runner.storage import Location

JOINED_NOTE = "using the files of other rows, which are named by key"


class RoleMapper:
    """Maps the fields of one source's records to the model's roles."""

    def __init__(self, table: str, source: DataSource, columns: Mapping[str, Column], checksums: bool = True) -> None:
        self._table, self._source, self._columns = table, source, columns
        self._names = {role: self._names_for(role, column) for role, column in columns.items()}
        self._needed = [role for role, column in columns.items() if column.required or role in source.columns]
        try:
            self._caption = source.caption and text_cell(source.caption, "caption", ())
        except UnusableRecord as error:
            raise UserError(f"{table}.caption{error}. Use a shorter, plain text.") from None
        if self._caption:
            self._needed = [role for role in self._needed if role != "text" or role in source.columns]
        # These roles are required in every record of a part if any of its records has them.
        self._all_or_none = {role for role in self._needed if columns[role].may_be_absent} - source.columns.keys()
        self._strip = [re.compile(pattern) for pattern in source.strip]
        self._filter_columns = {
            f"filters.{name}.{key}": normalize_name(column)
            for name, rule in source.filters.items()
            for key, column in (("column", rule.column), ("per", rule.per))
            if column
        }
        verbatim = {name for role, names in self._names.items() if columns[role].kind == "verbatim" for name in names}
        filtered = {normalize_name(rule.column) for rule in source.filters.values()}
        self._filtered_verbatim = sorted(verbatim & filtered) if source.reader_version > 2 else []
        files = frozenset(name for role, names in self._names.items() if columns[role].is_file for name in names)
        self._joins = {
            role: JoinedRows(column.join, self._names[role], self._all_records)
            for role, column in columns.items()
            if column.join and source.reader_version > 1
        }
        join_columns = [name for join in self._joins.values() for name in join.columns]
        names = frozenset(
            [*self._filter_columns.values(), *join_columns, *(name for names in self._names.values() for name in names)]
        )
        required = {role: self._names[role] for role in self._needed if role not in self._all_or_none}
        self.wanted = ReadOptions(table, required, names, files, version=source.reader_version)
        self.identity = [source.dump()[key] for key in ("root", "beside", "strip", "filters")]
        """The settings that decide which rows a shard gives. They are part of the key of its cached scan."""
        self.identity += [self._names, self._needed, {role: [c.kind, c.many] for role, c in columns.items()}]
        if source.reader_version > 1:
            by_extension = (
                kind
                for role, column in columns.items()
                if role not in source.columns | source.beside
                for kind in column.file_kinds
            )
            self.wanted = replace(
                self.wanted,
                kinds=tuple(dict.fromkeys(by_extension)),
                verbatim=any(column.kind == "verbatim" for column in columns.values()),
                header=tuple(map(normalize_name, source.header)) if source.header else None,
                quoting=source.quoting,
                folder_repeats=source.folder_repeats,
                checksums=checksums,
                optional_text=all(columns[role].is_file for role in required),
            )
            self.identity += [decoding_version(source.reader_version), source.caption, checksums, *join_columns]
        if self._filtered_verbatim:
            self.identity += [self._filtered_verbatim]
        if source.prior or source.num_repeats > 1:
            self.identity += [source.prior, source.num_repeats]

    def without_checksums(self) -> RoleMapper:
        return RoleMapper(self._table, self._source, self._columns, checksums=False)

    def _names_for(self, role: str, column: Column) -> tuple[str, ...]:
        """Return the field names that can fill a role, in order of preference."""
        configured = self._source.beside[role].of if role in self._source.beside else self._source.columns.get(role)
        if configured:
            names = [*map(normalize_name, [configured] if isinstance(configured, str) else configured)]
            # A folder has no column names, so a sidecar's `of` may name the main file's role or usual column too.
            for main_role, main in self._columns.items() if role in self._source.beside else ():
                if (
                    main.file_kinds
                    and main_role not in self._source.beside
                    and configured in (main_role, main.default_name)
                ):
                    names = [*dict.fromkeys([*names, *self._names_for(main_role, main)])]
        else:
            text_suffixes = ("txt", "caption") if role == "text" else ()
            extensions = [suffix for kind in column.file_kinds for suffix in SUFFIXES[kind]]
            suffixes = (*extensions, "data") if extensions else text_suffixes
            candidates = (
                normalize_name(column.default_name),
                role,
                *map(normalize_name, column.other_names),
                *suffixes,
            )
            names = [*dict.fromkeys(candidates)]
        # `flatten` keeps a whole object under its name followed by a dot.
        return tuple(name + dot for name in names for dot in (("", ".") if column.kind == "json" else ("",)))

    def rows(self, part: SourcePart, stats: Tally) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the position and the cells of each usable record of the part, and count the others in `stats`.

        A cell is text, a `JsonCell`, an `EmbeddedFile` or a `StandaloneFile`, or a list of one of these.
        """
        root, finder, seen = self._root(part), FileFinder(), set[str]()
        needed = {role for role in self._needed if role not in self._all_or_none or self._has_column(part, role)}
        for record in part.read(part.file, self.wanted):
            seen.update(record.fields if len(seen) < 200 else self.wanted.names.intersection(record.fields))
            if record.ignored:
                stats.ignore(f"{record.where} {record.problem}")
                continue
            if self._is_sidecar(record, root):
                continue
            if record.note:
                stats.note(record.note)
            try:
                if record.problem:
                    raise UnusableRecord(f" {record.problem}")
                if failed := self._source.filters and self._failed_filter(record):
                    stats.filtered[failed] = stats.filtered.get(failed, 0) + 1
                else:
                    repeats = record.repeats * self._source.num_repeats
                    yield from [(record.where, self._cells(record, needed, root, finder, stats))] * repeats
            except UnusableRecord as problem:
                stats.unusable += 1
                stats.missing_files |= isinstance(problem, MissingFile)
                stats.problems += [f"{record.where}{problem}"][: Tally.MOST_LISTED - len(stats.problems)]
        stats.fields = sorted(name for name in seen if not name.endswith(".") or name in self.wanted.names)

    def require_fields(self, stats: Tally) -> None:
        """Raise `UserError` if no record has a required column. That is a mistake in the manifest, not in the rows."""
        keys = {f"columns.{role}": names for role, names in self.wanted.required.items()}
        keys |= {key: (name,) for key, name in self._filter_columns.items()}
        mistakes = [
            f'no column "{names[0]}". {suggest(names[0], stats.fields, "It has")} See {self._table}.{key}.'
            for key, names in keys.items()
            if stats.fields and set(names).isdisjoint(stats.fields)
        ]
        if mistakes:
            raise UserError(f"{self._source.uri} cannot be used:\n{listing([*mistakes, *stats.problems[:1]])}")

    def present_in(self, record: Record) -> set[str]:
        """Return the roles for which the record has a field, whatever its value."""
        return {role for role, names in self._names.items() if any(name in record.fields for name in names)}

    def _root(self, part: SourcePart) -> Location:
        return Location.of(self._source.root) if self._source.root else part.folder or part.file.parent

    def _is_sidecar(self, record: Record, root: Location) -> bool:
        """Whether a folder's image is another row's sidecar, such as its mask, and so not a row itself."""
        return any(
            isinstance(file, Location) and file.uri.startswith(f"{folder}/") and file.uri.endswith(sidecar.suffix)
            for role, sidecar in self._source.beside.items()
            if role in self._columns and not self._columns[role].by_extension
            # Beside the rows' own files, only a suffix such as "_mask.png" tells them apart.
            if (folder := Location.of(sidecar.folder).uri).startswith(f"{root}/") or sidecar.suffix.rfind(".") > 0
            for file in record.fields.values()
        )

    def _all_records(self) -> Iterator[tuple[Record, Location]]:
        for part in self._source.parts():
            root = self._root(part)
            yield from ((record, root) for record in part.read(part.file, self.wanted))

    def _has_column(self, part: SourcePart, role: str) -> bool:
        return any(role in self.present_in(record) for record in part.read(part.file, self.wanted))

    def _failed_filter(self, record: Record) -> str | None:
        for name, rule in self._source.filters.items():
            cell, divisor = (
                record.fields.get(normalize_name(column), "") if column else "" for column in (rule.column, rule.per)
            )
            is_verbatim = normalize_name(rule.column) in self._filtered_verbatim
            read, longest = (verbatim_cell, MAX_JSON_BYTES) if is_verbatim else (text_cell, MAX_TEXT)
            # `read` would count such a text as unreadable, although this filter is there to drop it.
            is_huge = rule.max_length and isinstance(cell, str) and len(cell) > max(rule.max_length, longest)
            if is_huge or (
                cell != "" and not passes(rule, read(cell, rule.column, self._strip), str(divisor), longest)
            ):
                return f"{self._table}.filters.{name}"
        return None

    def _cells(
        self, record: Record, needed: set[str], root: Location, finder: FileFinder, stats: Tally
    ) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for role, column in self._columns.items():
            if role in self._joins and (others := self._joins[role].files_of(record)):
                cells[role] = [file_cell(*field, self._source.beside.get(role), finder) for field in others]
                stats.note(JOINED_NOTE)
                continue
            values = [value for name in self._names[role] if (value := record.fields.get(name, "")) != ""]
            if column.many:
                values = [entry for value in values for entry in (value if isinstance(value, list) else [value])]
            if column.is_file:
                sidecar = self._source.beside.get(role)
                if len(column.file_kinds) > 1 and role not in self._source.columns:
                    _require_one_kind(record, column)
                try:
                    values = [file_cell(value, root, sidecar, finder) for value in values[: None if column.many else 1]]
                except MissingFile as error:
                    raise MissingFile(f"{error}. {column.if_missing}" if column.if_missing else str(error)) from None
            else:
                values = self._text_values(values, role)
            if role == "text" and self._caption and not values:
                values = [self._caption]
                stats.note(f"no text in the data, so {self._table}.caption is used")
            if role == PRIOR_ROLE and self._source.prior:
                values = ["true"]
            if values:
                cells[role] = values if column.many else values[0]
            elif role in needed:
                raise UnusableRecord(f' has no "{self._names[role][0]}"')
        return cells

    def _text_values(self, values: list[Any], role: str) -> list[Any]:
        column, name = self._columns[role], self._names[role][0]
        if column.kind == "json":
            return [json_cell(value, name) for value in values]
        if self._source.reader_version > 1 and any(isinstance(value, dict) for value in values):
            raise UnusableRecord(f' has no text in "{name}", but JSON objects')
        cell = verbatim_cell if column.kind == "verbatim" else text_cell
        return [text for value in values if (text := cell(value, name, self._strip))]


def _require_one_kind(record: Record, column: Column) -> None:
    """Refuse a sample such as a.mp4 with a.jpg, where a column that takes either would silently drop one."""
    if all(any(suffix in record.fields for suffix in SUFFIXES[kind]) for kind in column.file_kinds):
        raise UnusableRecord(" names both an image and a video. Rename or remove one of them")
