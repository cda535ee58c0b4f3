"""Checkpoints of more ranks than a test can start as processes. The ranks are threads, and check what they load."""

import pytest

from benchmarks.many_ranks.checkpoints import resume, save
from benchmarks.many_ranks.traffic import new_attempt
from runner.errors import UserError
from runner.runs.checkpoints import COMMIT
from runner.runs.run import Run


def saved(store, ranks):
    attempt = new_attempt(store, ranks)
    return attempt, save(attempt, ranks), Run(attempt.run_folder).checkpoint()


def test_the_index_of_many_ranks_counts_their_shards_and_loads_on_any_number(store):
    attempt, threads, checkpoint = saved(store, 24)
    assert (checkpoint.folder / COMMIT).read_json()["format"] == 2
    # 200 rows are 22 shards of 9 rows, one of 2 rows and an empty one.
    assert checkpoint.index["weights"]["model/0.narrow"]["pieces"] == [
        ["weights-0-0.safetensors", 0, 9 * 16, 22],
        ["weights-22-0.safetensors", 198 * 16, 200 * 16, 1],
    ]
    # Only rank 0 receives the other ranks' index entries.
    assert max(threads.received[1:]) < 100
    for ranks in (24, 1, 5, 31):
        resume(attempt, ranks)

    (checkpoint.folder / "attempt1-ema-23-1.safetensors").write(b"")
    with pytest.raises(UserError, match=r"ema-23-1\.safetensors has 0 bytes"):
        resume(attempt, 24)


def test_few_ranks_write_the_format_that_earlier_releases_read(store):
    _, _, checkpoint = saved(store, 16)
    assert (checkpoint.folder / COMMIT).read_json()["format"] == 1
    assert [len(piece) for piece in checkpoint.index["weights"]["model/0.narrow"]["pieces"]] == [3] * 16
