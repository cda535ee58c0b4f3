"""Config classes for the built-in data sources and sample orders."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from runner.plugin import DataSource, OrderSpec, PositiveInt

if TYPE_CHECKING:
    from runner.plugin import BucketRows, RowStream, SourcePart


class BuiltInSource(DataSource):
    """Data in a built-in layout. `type` names the layout, and "auto" detects it."""

    def parts(self) -> list[SourcePart]:
        from runner.data.sources.layouts import LayoutDetector

        detector = LayoutDetector(self.uri, self.files, self.root, self.reader_version)
        layout = "json" if self.type == "jsonl" else self.type
        return detector.parts(layout, is_table=self.header is not None)


class Shuffle(OrderSpec):
    """Visits every row once per pass over the data, in a new random order each time."""

    follows_rows = False

    def build(self, members: BucketRows, passes: int) -> RowStream:
        from runner.data.shuffling import ShuffleStream

        return ShuffleStream(members)


class Window(OrderSpec):
    """Visits every row once per pass, shuffling within a few shards at a time, so that whole shards can be streamed."""

    follows_shards = True

    shards: PositiveInt = 8
    """How many shards are shuffled together."""

    def build(self, members: BucketRows, passes: int) -> RowStream:
        from runner.data.shuffling import WindowStream

        return WindowStream(members, self.shards)


class Curriculum(OrderSpec):
    """For a sorted table: favors the rows at its start early in the run, and the rows at its end later on."""

    portion: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The fraction of the rows that is drawn in each pass."""

    def drawn(self, rows: int) -> int:
        return max(1, int(round(self.portion * rows, 6)))

    def build(self, members: BucketRows, passes: int) -> RowStream:
        from runner.data.shuffling import Curricular

        return Curricular(members, self.drawn(len(members.rows)), passes)
