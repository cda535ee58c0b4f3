"""torchrun itself, with the workers' exit codes kept and its own tracebacks left out.

python -m runner.launch.torchrun SCRATCH [torchrun's arguments]
"""

import logging
import sys
from pathlib import Path

from runner.processes import die_with_parent
from runner.runs.scratch import Scratch


def main(scratch: str, *arguments: str) -> int:
    die_with_parent()
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)
    try:
        run.main([f"--log-dir={scratch}/torchrun", *arguments])
    except ChildFailedError as error:
        Scratch(Path(scratch)).record_exit_codes({rank: failure.exitcode for rank, failure in error.failures.items()})
        return 1
    except SignalException as error:
        return 128 + error.sigval
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
