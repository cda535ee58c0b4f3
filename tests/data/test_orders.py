"""The guarantees of every sample order, on any data and with any number of ranks and micro-batch size."""

import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.data.index import SourceRange, Summary
from runner.data.order import Order
from runner.data.selection import group_rows, split_rows
from runner.data.shuffling import permuted_index
from runner.distributed.sequence import SequenceGroup
from runner.distributed.world import World
from runner.plugin import Buckets, DataSource
from runner.plugin.config.manifest import Train
from runner.train.loader import Loader

ORDERS = st.one_of(
    st.just({"type": "shuffle"}),
    st.builds(dict, type=st.just("window"), shards=st.integers(1, 4)),
    st.builds(dict, type=st.just("curriculum"), portion=st.sampled_from([1.0, 0.95, 0.3])),
)
WIDTHS = st.lists(st.sampled_from([8, 16, 24]), min_size=1, max_size=40)
many_examples = settings(max_examples=150)


def summary_of(sizes, shard=5):
    ends = np.cumsum(sizes).tolist()
    tables = ["data", *(f"data.mix.{n}" for n in range(1, len(sizes)))]
    spans = [SourceRange(table, end - size, end, False) for table, size, end in zip(tables, sizes, ends, strict=True)]
    shards = [start for span in spans for start in range(span.start, span.stop, shard)]
    return Summary("", "", ends[-1], spans, shards, 0, 0, [], {})


def order_of(widths, order, batch, *, sizes=None, weights=None, repeat=1, seed=0, epochs=3.0):
    """Build an `Order` in which each row's width decides its bucket."""
    sizes = sizes or [len(widths)]
    weights = weights or [None] * len(sizes)
    mix = {str(n): {"uri": "/", "weight": weight} for n, weight in enumerate(weights) if n}
    spec, summary = DataSource.of(uri="/", order=order, repeat=repeat, weight=weights[0], mix=mix), summary_of(sizes)
    sample_shape = dict.fromkeys(("height", "frames", "length"), np.zeros(len(widths), int)) | {
        "width": np.array(widths)
    }
    training, groups = group_rows(np.arange(len(widths)), spec, summary, sample_shape, None)
    train = Train(epochs=epochs, global_batch=batch * repeat, micro_batch=1)
    return Order(spec, summary, training, groups, train, seed)


def stream(order, batch, steps):
    return [row for step in steps for row in order.rows(step, range(batch))]


def drawn(order, rows):
    return max(1, math.floor(order.get("portion", 1) * rows + 1e-9))


@many_examples
@given(ORDERS, st.integers(1, 70), st.integers(1, 9), st.integers(0, 10**9), st.integers(0, 9))
def test_an_epoch_holds_each_row_once_or_a_portion_of_them(order, size, batch, epoch, seed):
    length, built = drawn(order, size), order_of([8] * size, order, batch, seed=seed)
    first, skip = divmod(epoch * length, batch)
    rows = stream(built, batch, range(first, first + length // batch + 2))[skip : skip + length]
    assert len(set(rows)) == length and set(rows) <= set(range(size)) and built.steps == math.ceil(3 * length / batch)


@many_examples
@given(ORDERS, WIDTHS, st.integers(1, 9), st.integers(0, 10**6))
def test_a_step_has_one_bucket_and_a_small_bucket_is_padded_not_dropped(order, widths, batch, epoch):
    widths = [*widths, 32]
    built, expected_counts = order_of(widths, order, batch), {w: drawn(order, n) for w, n in Counter(widths).items()}
    steps = [built.rows(epoch * built.steps_per_epoch + step, range(batch)) for step in range(built.steps_per_epoch)]
    assert all(len({widths[row] for row in rows}) == 1 for rows in steps)
    for width, count in expected_counts.items():
        seen = Counter(row for rows in steps for row in rows if widths[row] == width)
        assert len(seen) == count and seen.total() == batch * math.ceil(count / batch)
        assert max(seen.values()) - min(seen.values()) <= 1
    assert built.padding == batch * len(steps) - sum(expected_counts.values())


@many_examples
@given(
    ORDERS.filter(lambda order: order.get("portion", 1) == 1),
    st.lists(st.tuples(st.integers(4, 30), st.integers(1, 4)), min_size=2, max_size=3),
)
def test_a_mix_gives_each_source_its_share_and_visits_its_rows_equally_often(order, sources):
    (sizes, weights), total = map(list, zip(*sources, strict=True)), sum(size for size, _ in sources)
    built = order_of([8] * total, order, 1, sizes=sizes, weights=weights)
    seen = Counter(stream(built, 1, range(round(7 * built.steps_per_epoch))))
    for span, weight in zip(summary_of(sizes).spans, weights, strict=True):
        visits = [seen[row] for row in range(span.start, span.stop)]
        assert max(visits) - min(visits) <= 1 and sum(visits) / 7 == pytest.approx(total * weight / sum(weights), abs=1)
    assert sorted(stream(order_of([8] * total, order, 1, sizes=sizes), 1, range(total))) == list(range(total))


@many_examples
@given(
    ORDERS,
    WIDTHS,
    st.sampled_from([1, 2, 3]),
    st.sampled_from([1, 2, 3, 6]),
    st.integers(1, 7),
    st.sampled_from([1, 2]),
    st.integers(0, 10**6),
)
def test_batches_do_not_depend_on_the_parallel_layout_and_repeat_as_asked(
    order, widths, repeat, micro_batch, ranks, sequence, step
):
    """Read the batches through the loader, as each rank would."""
    expected, found = order_of(widths, order, 6, repeat=repeat).rows(step, range(6 * repeat)), Counter()
    manifest = SimpleNamespace(seed=0, train=Train(steps=1, global_batch=6 * repeat, micro_batch=micro_batch))
    objective = SimpleNamespace(prepare=lambda batch, micro_batch, draws: (batch, {}))
    for rank in range(ranks * sequence):
        world = World(torch.device("cpu"), rank, ranks * sequence, sequence=SequenceGroup(sequence, rank % sequence))
        rank_order, data = order_of(widths, order, 6, repeat=repeat), SimpleNamespace(on_the_fly=None)
        loader = Loader(manifest, objective, range(len(widths)), rank_order, data, world)
        for work in loader[step]:
            found.update(dict.fromkeys(zip(work.micro_batch.positions, work.inputs, strict=True), work.weight))
    assert +found == dict.fromkeys(enumerate(expected), 1) and expected == expected[:6] * repeat


def test_a_window_stays_with_its_shards_and_mixes_them():
    built = order_of([8] * 60, {"type": "window", "shards": 3}, 15)
    epochs = [[[row // 5 for row in built.rows(4 * epoch + n, range(15))] for n in range(4)] for epoch in (0, 1)]
    assert all(len(set(shards)) == 3 and shards[:5] != shards[:1] * 5 for windows in epochs for shards in windows)
    assert [*map(set, epochs[0])] != [*map(set, epochs[1])]


def test_the_curriculum_draws_by_the_weights_of_its_epoch():
    built = order_of([8] * 100_000, {"type": "curriculum", "portion": 0.03}, 3000, epochs=4.0)
    for epoch in range(4):
        weights = (1 + np.cos(np.pi * (epoch / 4 - np.arange(10) / 9))) / 2
        bins = np.bincount(np.array(built.rows(epoch, range(3000))) // 10_000, minlength=10)
        assert bins / 3000 == pytest.approx(weights / weights.sum(), abs=0.02)


@pytest.mark.parametrize("size", [3, 20, 1000])
def test_the_shuffle_puts_any_row_anywhere(size):
    pairs = np.array([[permuted_index(position, size, seed) for position in (0, 1)] for seed in range(6000)])
    for values, count in ((pairs[:, 0], size), ((pairs[:, 1] - pairs[:, 0]) % size - 1, size - 1)):
        chi_squared = ((np.bincount(values, minlength=count) - 6000 / count) ** 2 / (6000 / count)).sum()
        assert chi_squared < count + 4 * math.sqrt(2 * count)


def test_the_held_out_rows_follow_their_media_and_not_the_table():
    keys = np.frombuffer(np.random.default_rng(0).bytes(16 * 50), "S16")
    spec, usable = DataSource.of(uri="/", held_out=0.1), np.ones(100, bool)
    training, held_out = split_rows(spec, summary_of([100]), usable, np.concatenate([keys, keys[::-1]]))
    assert len(held_out) == 10 and sorted([*training, *held_out]) == list(range(100))
    assert held_out.tolist() == sorted(99 - held_out)


def test_aspect_buckets_are_the_published_ones():
    buckets = Buckets(base=480)
    assert buckets.all_sizes()[:7] == [
        (960, 240),
        (944, 240),
        (928, 240),
        (912, 240),
        (896, 240),
        (896, 256),
        (880, 256),
    ]
    sources = [(1920, 1080), (720, 1280), (500, 500), (640, 480)]
    assert (len(buckets.all_sizes()), [buckets.size_for(*size) for size in sources]) == (
        91,
        [(624, 352), (352, 624), (480, 480), (544, 416)],
    )
