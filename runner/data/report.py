"""What `runner check --data` and `runner prepare` say of the data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.filesize import decimal

from runner.data.cache import content_store
from runner.data.index import Index, Summary
from runner.data.prepared import IndexedData
from runner.data.selection import Verdicts
from runner.data.sources.tally import Tally
from runner.errors import listing
from runner.plugin import DataSource


def left_out(index: Index, summary: Summary, verdicts: Verdicts, most: int) -> list[str]:
    lines = [f"Filtered out {count} rows: {name}." for name, count in summary.filtered.items()]
    if summary.ignored:
        lines.append(f"Not using {summary.ignored} files:\n{_named(summary.ignored_files, summary.ignored, most)}")
    for reason, rows in verdicts.skipped.items():
        lines.append(f"Skipped {len(rows)} rows: {reason}.\n{_rows_named(index, rows, most)}")
    return lines


def counts(samples: IndexedData, summary: Summary, verdicts: Verdicts, media: NDArray[Any], most: int) -> list[str]:
    """`media` are the keys of the rows' media. Up to `most` names are listed for each finding."""
    index, used = samples.index, np.sort(np.concatenate([samples.training, samples.held_out]))
    lines = [f"{len(samples.training)} rows for training, {len(samples.held_out)} held out.", *summary.notes]
    lines += left_out(index, summary, verdicts, most)
    if unusable := summary.unusable + verdicts.unreadable:
        problems = [*summary.problems, *verdicts.problems]
        lines.append(f"Left out {unusable} unreadable rows:\n{_named(problems, unusable, most)}")
    for message, is_cut in verdicts.truncated.items():
        if len(rows := used[is_cut[used]]):
            sentence = message.replace("{rows}", f"{len(rows)} of {len(used)} rows")
            lines.append(f"{sentence}, as in {', '.join(map(index.label, rows[:3].tolist()))}.")
    if len(samples.held_out):
        seen = content_store.look_up(np.sort(media[samples.training]), media[samples.held_out]) >= 0
        if len(rows := np.sort(samples.held_out[seen])):
            lines.append(
                f"Warning: {len(rows)} of the {len(samples.held_out)} held-out rows are training rows too, by their "
                f"contents, so the evaluation will look better than it is:\n{_rows_named(index, rows, most)}"
            )
    return lines


def cache_size(sizes: Mapping[str, float], estimated: Collection[str] = (), sampled: int = 0) -> list[str]:
    """`sizes` are bytes by encoder. The `estimated` ones are not cached, and were run on so many rows."""
    lines = []
    # An encoder may store nothing: it only measures, or waits for an earlier stage's weights.
    sizes = {name: size for name, size in sizes.items() if size}
    if cached := {name: size for name, size in sizes.items() if name not in estimated}:
        lines.append(f"The cache takes {_by_encoder(cached)}.")
    if uncached := {name: size for name, size in sizes.items() if name in estimated}:
        lines.append(
            f"Caching the rest would take about {_by_encoder(uncached)}, to judge by "
            f"{sampled} rows. To encode and check all rows, add --set data.cache=true."
        )
    return lines


def _by_encoder(sizes: Mapping[str, float]) -> str:
    each = ", ".join(f"{name} {decimal(round(size))}" for name, size in sizes.items())
    return f"{decimal(round(sum(sizes.values())))} ({each})"


def _rows_named(index: Index, rows: NDArray[Any], most: int) -> str:
    return _named([*map(index.label, rows[:most].tolist())], len(rows), most)


def _named(names: Sequence[str], count: int, most: int) -> str:
    hint = "; runner check --data lists them" if most < Tally.MOST_LISTED else ""
    more = [f"... and {count - most} more{hint}"] if count > most else []
    return listing([*names[:most], *more], most + 1)


def sizes(spec: DataSource, samples: IndexedData, summary: Summary, verdicts: Verdicts) -> list[str]:
    lines = []
    sample_shape = {name: values[samples.training] for name, values in verdicts.sample_shape.items()}
    if (seconds := sample_shape["seconds"]).any():
        spread = f"{seconds.min():.2f} s to {seconds.max():.2f} s, median {np.median(seconds):.2f} s"
        lines.append(f"Durations: {spread}; {seconds.sum(dtype=np.float64) / 3600:.3f} hours in all.")
    if (before := sample_shape["source_frames"]).any():
        after = np.maximum(sample_shape["frames"], sample_shape["length"])
        lines.append(
            f"Frames: {before.min()} to {before.max()} in the files, {after.min()} to {after.max()} in training."
        )
    by_bucket: Counter[tuple[int, int, int, int]] = Counter()
    by_source: Counter[str] = Counter()
    for group in samples.groups:
        by_bucket[group.bucket] += group.stop - group.start
        by_source[summary.spans[group.source].table] += group.stop - group.start
    if len(by_source) > 1:
        lines += [f"{table}: {count} rows" for table, count in by_source.items()]
    return lines + [f"Bucket {_name(bucket, spec)}: {count} rows" for bucket, count in by_bucket.items()]


def _name(bucket: tuple[int, int, int, int], spec: DataSource) -> str:
    (width, height, frames, number), ends = bucket, sorted(spec.buckets.lengths)
    words = [*([f"{width}x{height}"] if width else []), *([f"{frames} frames"] if frames else [])]
    if ends:
        words.append(f"length up to {ends[number]}" if number < len(ends) else f"length over {ends[-1]}")
    return ", ".join(words) or "of all"
