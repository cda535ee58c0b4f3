"""torchrun itself, with the workers' exit codes kept and its own tracebacks left out.

python -m runner.agent.torchrun SCRATCH [torchrun's arguments]
"""

import contextlib
import logging
import os
import signal
import sys
from pathlib import Path

import psutil

from runner.processes import STOP_SIGNALS, die_with_parent, importing
from runner.runs.scratch import Scratch


def _pass_on(number: int, _: object) -> None:
    """torchrun's own handler gives the ranks 30 seconds in some versions, and abandons them at a second signal."""
    if not (ranks := psutil.Process().children()):
        os._exit(128 + number)
    for rank in ranks:
        with contextlib.suppress(psutil.Error):
            rank.terminate()


def main(scratch: str, *arguments: str) -> int:
    die_with_parent()
    for number in STOP_SIGNALS:
        signal.signal(number, _pass_on)
    with importing():
        from torch.distributed import run
        from torch.distributed.elastic.multiprocessing.api import SignalException
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)
    try:
        run.main([f"--log-dir={scratch}/torchrun", "--signals-to-handle=SIGQUIT", *arguments])
    except ChildFailedError as error:
        Scratch(Path(scratch)).record_exit_codes({rank: failure.exitcode for rank, failure in error.failures.items()})
        return 1
    except SignalException as error:
        return 128 + error.sigval
    return 0


if __name__ == "__main__":
    # Tearing torch down takes most of a second, and nothing is left to write.
    os._exit(main(*sys.argv[1:]))
