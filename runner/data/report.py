"""The report on the data that `runner check --data` and `runner prepare` print. Each function returns its lines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.filesize import decimal

from runner.data.cache import content_store
from runner.data.index import Index, Summary
from runner.data.messages import pluralize
from runner.data.prepared import IndexedData
from runner.data.selection import RowResults
from runner.data.sources.tally import Tally
from runner.errors import listing
from runner.plugin import DataSource


def describe_left_out(index: Index, summary: Summary, results: RowResults, max_listed: int) -> list[str]:
    """Report the filtered rows, the unused files and the skipped rows."""
    lines = [f"Filtered out {pluralize(count, 'row')}: {name}." for name, count in summary.filtered.items()]
    if summary.ignored:
        names = _list_names(summary.ignored_files, summary.ignored, max_listed)
        lines.append(f"Not using {pluralize(summary.ignored, 'file')}:\n{names}")
    for reason, rows in results.skipped.items():
        lines.append(f"Skipped {pluralize(len(rows), 'row')}: {reason}.\n{_list_rows(index, rows, max_listed)}")
    return lines


def describe_counts(
    data: IndexedData, summary: Summary, results: RowResults, media_keys: NDArray[Any], max_listed: int
) -> list[str]:
    """Report how many rows are used, left out or truncated, and warn of held-out rows that are also trained on.

    `media_keys` are the hashes of the rows' media. Each list names up to `max_listed` rows.
    """
    index, used = data.index, np.sort(np.concatenate([data.training, data.held_out]))
    lines = [f"{pluralize(len(data.training), 'row')} for training, {len(data.held_out)} held out.", *summary.notes]
    lines += describe_left_out(index, summary, results, max_listed)
    if unusable := summary.unusable + results.unreadable:
        problems = [*summary.problems, *results.problems]
        lines.append(
            f"Left out {pluralize(unusable, 'unreadable row')}:\n{_list_names(problems, unusable, max_listed)}"
        )
    for message, is_truncated in results.truncated.items():
        if len(rows := used[is_truncated[used]]):
            sentence = message.replace("{rows}", f"{len(rows)} of {pluralize(len(used), 'row')}")
            lines.append(f"{sentence}, as in {', '.join(map(index.label, rows[:3].tolist()))}.")
    if len(data.held_out):
        in_training = content_store.find_keys(np.sort(media_keys[data.training]), media_keys[data.held_out]) >= 0
        if len(rows := np.sort(data.held_out[in_training])):
            lines.append(
                f"Warning: the training data has the same contents as {len(rows)} of the "
                f"{pluralize(len(data.held_out), 'held-out row')}, so the evaluation will look better than it is:\n"
                f"{_list_rows(index, rows, max_listed)}"
            )
    return lines


def describe_cache_size(sizes: Mapping[str, float], estimated: Collection[str] = (), sampled: int = 0) -> list[str]:
    """Report the cache's size, given each encoder's bytes.

    The `estimated` encoders are not cached, and their sizes were extrapolated from `sampled` rows.
    """
    lines = []
    # An encoder stores nothing if it only measures the rows, or if it needs the weights of an earlier stage.
    sizes = {name: size for name, size in sizes.items() if size}
    if cached := {name: size for name, size in sizes.items() if name not in estimated}:
        lines.append(f"The cache takes {_by_encoder(cached)}.")
    if uncached := {name: size for name, size in sizes.items() if name in estimated}:
        lines.append(
            f"Caching the rest would take about {_by_encoder(uncached)}, estimated from "
            f"{pluralize(sampled, 'row')}. To encode and check all rows, add --set data.cache=true."
        )
    return lines


def _by_encoder(sizes: Mapping[str, float]) -> str:
    each = ", ".join(f"{name} {decimal(round(size))}" for name, size in sizes.items())
    return f"{decimal(round(sum(sizes.values())))} ({each})"


def _list_rows(index: Index, rows: NDArray[Any], max_listed: int) -> str:
    return _list_names([*map(index.label, rows[:max_listed].tolist())], len(rows), max_listed)


def _list_names(names: Sequence[str], count: int, max_listed: int) -> str:
    hint = "; runner check --data lists them" if max_listed < Tally.MOST_LISTED else ""
    more = [f"... and {count - max_listed} more{hint}"] if count > max_listed else []
    return listing([*names[:max_listed], *more], max_listed + 1)


def describe_sizes(spec: DataSource, data: IndexedData, summary: Summary, results: RowResults) -> list[str]:
    """Report the training rows' durations and frame counts, and the number of rows in each source and bucket."""
    lines = []
    sample_shape = {name: values[data.training] for name, values in results.sample_shape.items()}
    if (seconds := sample_shape["seconds"]).any():
        summary_line = f"{seconds.min():.2f} s to {seconds.max():.2f} s, median {np.median(seconds):.2f} s"
        lines.append(f"Durations: {summary_line}; {seconds.sum(dtype=np.float64) / 3600:.3f} hours in total.")
    if (before := sample_shape["source_frames"]).any():
        after = np.maximum(sample_shape["frames"], sample_shape["length"])
        lines.append(
            f"Frames: {before.min()} to {before.max()} in the files, {after.min()} to {after.max()} in training."
        )
    by_bucket: Counter[tuple[int, int, int, int]] = Counter()
    by_source: Counter[str] = Counter()
    for group in data.groups:
        by_bucket[group.bucket] += group.stop - group.start
        by_source[summary.spans[group.source].table] += group.stop - group.start
    if len(by_source) > 1:
        lines += [f"{table}: {pluralize(count, 'row')}" for table, count in by_source.items()]
    return lines + [
        f"Bucket {_bucket_name(bucket, spec)}: {pluralize(count, 'row')}" for bucket, count in by_bucket.items()
    ]


def _bucket_name(bucket: tuple[int, int, int, int], spec: DataSource) -> str:
    (width, height, frames, number), limits = bucket, sorted(spec.buckets.lengths)
    words = [*([f"{width}x{height}"] if width else []), *([pluralize(frames, "frame")] if frames else [])]
    if limits:
        words.append(f"length up to {limits[number]}" if number < len(limits) else f"length over {limits[-1]}")
    return ", ".join(words) or "of all rows"
