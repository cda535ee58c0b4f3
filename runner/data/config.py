"""The built-in data sources and orders."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from runner.plugin import DataSource, OrderSpec, PositiveInt

if TYPE_CHECKING:
    from runner.plugin import BucketRows, RowStream, SourcePart


class BuiltInSource(DataSource):
    """Its `type` names the layout, or is "auto"."""

    def parts(self) -> list[SourcePart]:
        from runner.data.sources.layouts import Layouts

        layouts = Layouts(self.uri, self.files, self.root, self.reader_version)
        layout = "json" if self.type == "jsonl" else self.type
        return layouts.parts(layout, is_table=self.header is not None)


class Shuffle(OrderSpec):
    """Every row once a pass, in a new order each time."""

    follows_rows = False

    def build(self, members: BucketRows, passes: int) -> RowStream:
        from runner.data.shuffling import Shuffled

        return Shuffled(members)


class Window(OrderSpec):
    """Every row once a pass, from a few shards at a time."""

    follows_shards = True

    shards: PositiveInt = 8

    def build(self, members: BucketRows, passes: int) -> RowStream:
        from runner.data.shuffling import Windowed

        return Windowed(members, self.shards)


class Curriculum(OrderSpec):
    """For a sorted table: the favoured rows move from its start to its end as the run goes on."""

    portion: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the rows that a pass draws."""

    def drawn(self, rows: int) -> int:
        return max(1, int(round(self.portion * rows, 6)))

    def build(self, members: BucketRows, passes: int) -> RowStream:
        from runner.data.shuffling import Curricular

        return Curricular(members, self.drawn(len(members.rows)), passes)
