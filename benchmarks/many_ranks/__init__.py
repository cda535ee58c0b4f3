"""Counts what a large job asks of the run store and of the host's collectives, by running runner's code for every rank.

The store is a real MinIO server. The ranks and the nodes' agents are threads of this process.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

RANKS_PER_NODE = 8
SIZES = (64, 256, 1024)


def counts(folder: Path, sizes: Sequence[int] = SIZES) -> Iterator[str]:
    """Yield the counts for each number of ranks."""
    from benchmarks.many_ranks import agents, checkpoints, step
    from benchmarks.s3_server import minio
    from runner.runs.store import Store

    with minio(folder) as bucket:
        store = Store(bucket.uri)
        for ranks in sizes:
            nodes = ranks // RANKS_PER_NODE
            yield f"{ranks} ranks on {nodes} nodes"
            yield f"  Host collectives in a step: {step.host_collectives(store, ranks):g}"
            yield f"  Store requests in a minute: {agents.requests_per_minute(store, nodes)}"
            yield from (f"  {line}" for line in checkpoints.save_and_resume(store, ranks))
