"""Which row stands at each position of each step. Any step is reached without visiting those before it.

The rows of one bucket and source are a *stream*: pass after pass over them, in the order that `data.order` names.
An epoch takes a quota from each stream, which goes on where the last epoch left it. Within a bucket the sources are
interleaved evenly. With several buckets, each step belongs to one, and a bucket's last step is padded from its start.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.data.index import Summary
from runner.data.shuffling import generator
from runner.plugin import BucketRange, BucketRows, DataSource, RowStream
from runner.plugin.config.manifest import Train


class _Share(NamedTuple):
    stream: RowStream
    size: int
    """Of a pass."""
    quota: int
    """Of an epoch."""


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers in these proportions, and none of them 0."""
    ends = [round(total * part / sum(weights)) for part in np.cumsum(weights).tolist()]
    return [max(1, end - start) for start, end in zip([0, *ends], ends, strict=False)]


class Order:
    def __init__(
        self,
        spec: DataSource,
        summary: Summary,
        training: NDArray[Any],
        groups: Sequence[BucketRange],
        train: Train,
        seed: int,
    ) -> None:
        self._seed, self._batch = seed, train.global_batch // spec.repeat
        sizes = [max(1, spec.order.drawn(group.stop - group.start)) for group in groups]
        quotas = _quotas(spec, summary, groups, sizes)
        numbers = {bucket: n for n, bucket in enumerate(dict.fromkeys(group.bucket for group in groups))}
        self._totals = [0] * len(numbers)
        for group, quota in zip(groups, quotas, strict=True):
            self._totals[numbers[group.bucket]] += quota
        self._bucket_steps = [-(-total // self._batch) for total in self._totals]
        self.steps_per_epoch = sum(self._bucket_steps) if len(numbers) > 1 else self._totals[0] / self._batch
        self.steps = train.steps or max(1, math.ceil(round((train.epochs or 0) * self.steps_per_epoch, 6)))
        self.padding = sum(-total % self._batch for total in self._totals) if len(numbers) > 1 else 0
        """How many of an epoch's samples only fill a bucket's last step."""

        self._shares: list[list[_Share]] = [[] for _ in numbers]
        for number, (group, size, quota) in enumerate(zip(groups, sizes, quotas, strict=True)):
            span = summary.spans[group.source]
            shards = [start for start in summary.shards if span.start <= start < span.stop]
            members = BucketRows(training[group.start : group.stop], range(span.start, span.stop), shards, seed, number)
            passes = math.ceil(round(self.steps / self.steps_per_epoch * quota / size, 6))
            self._shares[numbers[group.bucket]].append(_Share(spec.order.build(members, max(1, passes)), size, quota))
        self._turns = lru_cache(maxsize=2)(self._arrange_turns)

    def rows(self, step: int, positions: range) -> list[int]:
        """Under `data.repeat` a step is so many copies of its samples, one after another."""
        places = [position % self._batch for position in positions]
        if len(self._totals) == 1:
            return [self._row(0, *divmod(step * self._batch + place, self._totals[0])) for place in places]
        epoch, turn = divmod(step, sum(self._bucket_steps))
        bucket, number = self._turns(epoch)[turn].tolist()
        return [self._row(bucket, epoch, (number * self._batch + place) % self._totals[bucket]) for place in places]

    def _arrange_turns(self, epoch: int) -> NDArray[Any]:
        """(bucket, its how-manyth step) for each step. Every bucket is spread over the whole epoch."""
        counts = np.array(self._bucket_steps)
        buckets = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        numbers = np.concatenate([np.arange(count, dtype=np.int32) for count in counts])
        times = (numbers + generator(self._seed, "buckets", epoch).random(len(numbers))) / counts[buckets]
        return np.stack([buckets, numbers], 1)[np.argsort(times, kind="stable")]

    def _row(self, bucket: int, epoch: int, place: int) -> int:
        left = self._totals[bucket]
        for stream, size, quota in self._shares[bucket]:
            before = place * quota // left
            if (place + 1) * quota // left > before:
                return stream.row(*divmod(epoch * quota + before, size))
            place, left = place - before, left - quota
        raise AssertionError("The last source takes every place that is left.")


def _quotas(spec: DataSource, summary: Summary, groups: Sequence[BucketRange], sizes: list[int]) -> list[int]:
    """An epoch is as long as one pass over everything. Weights only say who fills it."""
    if spec.weight is None:
        return sizes
    sources = sorted({group.source for group in groups})
    weights = [spec.sources()[summary.spans[source].table].weight or 0 for source in sources]
    quotas = [0] * len(groups)
    for source, total in zip(sources, apportion(sum(sizes), weights), strict=True):
        own = [number for number, group in enumerate(groups) if group.source == source]
        for number, quota in zip(own, apportion(total, [sizes[number] for number in own]), strict=True):
            quotas[number] = quota
    return quotas
