"""Computes which row is at each position of each step's global batch.

The order is a pure function of the seed, the step and the position. There is no sampler state to checkpoint, and any
step is computed without visiting the earlier ones. `Order.rows` gets from a step to its rows in three stages:

1. Step to bucket. With several buckets, each step takes all its samples from one bucket, and each bucket's steps are
   spread over the epoch. A bucket's last step is padded with samples from the start of the bucket's epoch. With a
   single bucket nothing is padded, and a step may span two epochs.
2. Position in the bucket to source. Each source has a *quota* of samples per epoch in each bucket, and the sources are
   interleaved evenly.
3. Position in the source's quota to row. The rows of one bucket and source form a `RowStream`: repeated passes over
   them, in the order that `data.order` selects (see `shuffling.py`). Each epoch continues the stream where the previous
   epoch stopped. A pass equals an epoch, unless `data.weight` changes the quotas.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.data.index import Summary
from runner.data.shuffling import seeded_rng
from runner.plugin import BucketRange, BucketRows, DataSource, RowStream
from runner.plugin.config.manifest import Train


class _SourceStream(NamedTuple):
    """The stream of one source within a bucket."""

    stream: RowStream
    pass_size: int
    """The number of samples in one pass of the stream."""
    quota: int
    """The number of samples that one epoch takes from it."""


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Split `total` into integers in proportion to the weights. Each is at least 1, even if the sum is then larger."""
    ends = [round(total * part / sum(weights)) for part in np.cumsum(weights).tolist()]
    return [max(1, end - start) for start, end in zip([0, *ends], ends, strict=False)]


class Order:
    """The rows of every training step, and the length of the run in `steps`."""

    def __init__(
        self,
        spec: DataSource,
        summary: Summary,
        training: NDArray[Any],
        groups: Sequence[BucketRange],
        train: Train,
        seed: int,
    ) -> None:
        self._seed, self._batch_size = seed, train.global_batch // spec.repeat
        pass_sizes = [max(1, spec.order.drawn(group.stop - group.start)) for group in groups]
        quotas = _quotas(spec, summary, groups, pass_sizes)
        bucket_ids = {bucket: n for n, bucket in enumerate(dict.fromkeys(group.bucket for group in groups))}
        self._bucket_samples = [0] * len(bucket_ids)
        for group, quota in zip(groups, quotas, strict=True):
            self._bucket_samples[bucket_ids[group.bucket]] += quota
        self._bucket_steps = [-(-total // self._batch_size) for total in self._bucket_samples]
        padded = len(bucket_ids) > 1
        self.steps_per_epoch = sum(self._bucket_steps) if padded else self._bucket_samples[0] / self._batch_size
        self.steps = train.steps or max(1, math.ceil(round((train.epochs or 0) * self.steps_per_epoch, 6)))
        self.padding = sum(-total % self._batch_size for total in self._bucket_samples) if padded else 0
        """How many samples in each epoch are repeats that fill a bucket's last step."""

        self._streams: list[list[_SourceStream]] = [[] for _ in bucket_ids]
        for number, (group, pass_size, quota) in enumerate(zip(groups, pass_sizes, quotas, strict=True)):
            span = summary.spans[group.source]
            shards = [start for start in summary.shards if span.start <= start < span.stop]
            rows = training[group.start : group.stop]
            bucket_rows = BucketRows(rows, range(span.start, span.stop), shards, seed, number)
            passes = math.ceil(round(self.steps / self.steps_per_epoch * quota / pass_size, 6))
            stream = spec.order.build(bucket_rows, max(1, passes))
            self._streams[bucket_ids[group.bucket]].append(_SourceStream(stream, pass_size, quota))
        self._schedule = lru_cache(maxsize=2)(self._bucket_schedule)

    def rows(self, step: int, positions: range) -> list[int]:
        """Return the rows at these positions of the step's global batch.

        With `data.repeat`, the global batch is that many copies of the same samples, one copy after another.
        """
        indices = [position % self._batch_size for position in positions]
        if len(self._bucket_samples) == 1:
            first = step * self._batch_size
            return [self._row(0, *divmod(first + index, self._bucket_samples[0])) for index in indices]
        epoch, epoch_step = divmod(step, sum(self._bucket_steps))
        bucket, bucket_step = self._schedule(epoch)[epoch_step].tolist()
        first = bucket_step * self._batch_size
        return [self._row(bucket, epoch, (first + index) % self._bucket_samples[bucket]) for index in indices]

    def _bucket_schedule(self, epoch: int) -> NDArray[Any]:
        """Return (bucket, step within the bucket) for each step of the epoch, spreading each bucket over the epoch."""
        counts = np.array(self._bucket_steps)
        buckets = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        bucket_steps = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
        jitter = seeded_rng(self._seed, "buckets", epoch).random(len(bucket_steps))
        sort_keys = (bucket_steps + jitter) / counts[buckets]
        return np.stack([buckets, bucket_steps], 1)[np.argsort(sort_keys, kind="stable")]

    def _row(self, bucket: int, epoch: int, index: int) -> int:
        """Return the row at this index of the bucket's samples for the epoch."""
        remaining = self._bucket_samples[bucket]
        for stream, pass_size, quota in self._streams[bucket]:
            # This source takes `quota` of the `remaining` indices, evenly spaced. The later sources share the others.
            taken = index * quota // remaining
            if (index + 1) * quota // remaining > taken:
                return stream.row(*divmod(epoch * quota + taken, pass_size))
            index, remaining = index - taken, remaining - quota
        raise AssertionError("The last source takes every remaining index.")


def _quotas(spec: DataSource, summary: Summary, groups: Sequence[BucketRange], pass_sizes: list[int]) -> list[int]:
    """Return each group's samples per epoch.

    An epoch is always as long as one pass over all the data. The weights only decide each source's share of it.
    """
    if spec.weight is None:
        return pass_sizes
    sources = sorted({group.source for group in groups})
    weights = [spec.sources()[summary.spans[source].table].weight or 0 for source in sources]
    quotas = [0] * len(groups)
    for source, total in zip(sources, apportion(sum(pass_sizes), weights), strict=True):
        source_groups = [number for number, group in enumerate(groups) if group.source == source]
        shares = apportion(total, [pass_sizes[number] for number in source_groups])
        for number, quota in zip(source_groups, shares, strict=True):
            quotas[number] = quota
    return quotas
