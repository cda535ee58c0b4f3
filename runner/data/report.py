"""What `runner check --data` and `runner prepare` say of the data."""

from __future__ import annotations

from collections import Counter

import numpy as np

from runner.data.index import Summary
from runner.data.samples import Samples
from runner.data.selection import Verdicts
from runner.errors import listing
from runner.manifest.sources import SourceSpec


def left_out(summary: Summary, verdicts: Verdicts) -> list[str]:
    return [
        *(f"Filtered out {count} rows: {name}." for name, count in summary.filtered.items()),
        *(f"Skipped {count} rows: {reason}." for reason, count in verdicts.skipped.items()),
    ]


def counts(samples: Samples, summary: Summary, verdicts: Verdicts, most: int) -> list[str]:
    lines = [
        f"{len(samples.training)} rows for training, {len(samples.held_out)} held out.",
        *left_out(summary, verdicts),
    ]
    if unusable := summary.unusable + verdicts.unreadable:
        lines.append(f"Left out {unusable} unreadable rows:\n{listing([*summary.problems, *verdicts.problems], most)}")
    return lines


def sizes(spec: SourceSpec, samples: Samples, summary: Summary, verdicts: Verdicts) -> list[str]:
    lines = []
    measures = {name: values[samples.training] for name, values in verdicts.measures.items()}
    if (seconds := measures["seconds"]).any():
        spread = f"{seconds.min():.2f} s to {seconds.max():.2f} s, median {np.median(seconds):.2f} s"
        lines.append(f"Durations: {spread}; {seconds.sum(dtype=np.float64) / 3600:.3f} hours in all.")
    if (before := measures["source_frames"]).any():
        after = np.maximum(measures["frames"], measures["length"])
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


def _name(bucket: tuple[int, int, int, int], spec: SourceSpec) -> str:
    (width, height, frames, number), ends = bucket, sorted(spec.buckets.lengths)
    words = [*([f"{width}x{height}"] if width else []), *([f"{frames} frames"] if frames else [])]
    if ends:
        words.append(f"length up to {ends[number]}" if number < len(ends) else f"length over {ends[-1]}")
    return ", ".join(words) or "of all"
