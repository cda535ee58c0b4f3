"""The worker process of `runner doctor --train`. It exits with 1 if a check fails.

`--tiny` uses the CPU's small sizes on a GPU too, which the simulated GPU needs.
"""

import signal
import sys

from runner.errors import Exit
from runner.processes import die_with_parent


def main() -> int:
    die_with_parent()
    from runner.diagnostics.checks import CHECKS, run_checks
    from runner.distributed.devices import choose_device

    device, failed = choose_device("auto"), False
    if device.type == "cpu":
        print("There is no GPU here, so these checks use the CPU, at tiny sizes.", flush=True)
    for result in run_checks(CHECKS, device, tiny=device.type == "cpu" or "--tiny" in sys.argv):
        print(result, flush=True)
        failed |= result.verdict == "WRONG"
    return Exit.FAILED if failed else Exit.FINISHED


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
