"""Run the CPU benchmarks of docs/performance.md: all of them, or only the named rows.

python -m benchmarks [ROW...]
"""

import os
import sys

from benchmarks import (
    checkpoints,
    compiled_resume,
    language_model,
    long_run,
    many_ranks,
    overhead,
    recipes,
    remote_data,
    run_store,
)
from benchmarks.rows import print_row

ROWS = {
    "check": overhead.check,
    "start": overhead.start,
    "step": overhead.step,
    "ddpm": overhead.ddpm_step,
    "language": language_model.against_trainers,
    **recipes.ROWS,
    "checkpoint": checkpoints.stall,
    "compiled": compiled_resume.first_step,
    "ranks": many_ranks.counts,
    "data": remote_data.waiting,
    "memory": long_run.growth,
    "ls": run_store.listing_time,
    "requests": run_store.listing_requests,
    "metrics": run_store.long_run_memory,
}


def main(*names: str) -> None:
    if unknown := set(names) - ROWS.keys():
        sys.exit(f"There is no row {min(unknown)}. Choose from: {', '.join(ROWS)}.")
    os.environ.update(OMP_NUM_THREADS="1", AWS_EC2_METADATA_DISABLED="true")
    for name in names or ROWS:
        print_row(ROWS[name])


if __name__ == "__main__":
    main(*sys.argv[1:])
