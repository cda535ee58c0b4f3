"""A thin wrapper around torchrun that records the workers' exit codes and suppresses torchrun's own tracebacks.

python -m runner.agent.torchrun SCRATCH [torchrun's arguments]
"""

import contextlib
import logging
import os
import signal
import sys
from pathlib import Path

import psutil

from runner.errors import Exit
from runner.processes import STOP_SIGNALS, die_with_parent, importing
from runner.runs.scratch import Outcome, Scratch


def _forward_signal(number: int, _: object) -> None:
    """Send SIGTERM to the ranks, or exit if none has started.

    torchrun's own handler gives the ranks only 30 seconds in some versions, and abandons them on a second signal.
    """
    if not (ranks := psutil.Process().children()):
        os._exit(128 + number)
    for rank in ranks:
        with contextlib.suppress(psutil.Error):
            rank.terminate()


def main(scratch: str, *arguments: str) -> int:
    die_with_parent()
    for number in STOP_SIGNALS:
        signal.signal(number, _forward_signal)
    with importing():
        import torch
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.api import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    files = Scratch(Path(scratch))
    if (needed := files.required_gpus()) and (found := torch.cuda.device_count()) < needed:
        cause = f'parallel.device is "cuda", so each process needs a GPU, but this node has {found} for {needed}.'
        files.record_outcome(Outcome(0, Exit.BAD_INPUT, 0, f'{cause} Use fewer processes, or "cpu".'))
        return 1
    logging.disable(logging.ERROR)
    try:
        run.main([f"--log-dir={scratch}/torchrun", "--signals-to-handle=SIGQUIT", *arguments])
    except ChildFailedError as error:
        files.record_exit_codes({rank: failure.exitcode for rank, failure in error.failures.items()})
        return 1
    except SignalException as error:
        return 128 + error.sigval
    return 0


if __name__ == "__main__":
    # Skip interpreter shutdown: unloading torch takes most of a second, and there is nothing left to flush.
    os._exit(main(*sys.argv[1:]))
