"""What every launcher starts on every node: python -m runner.launch.job RUN ATTEMPT.

Apart from the run store it needs nothing from the machine that submitted it.
"""

import sys
import traceback

from runner.errors import Exit, RunnerError
from runner.processes import StopFlag, die_with_parent, importing
from runner.streams import ignore_closed_output

CRASHED = 70
"""The job itself broke, as when the store is away. Unlike for a failed run, a scheduler may try again."""


def main(run: str, attempt: str) -> int:
    # Before any slow import: a container's first process ignores a signal for which it has no handler yet.
    stop = StopFlag().listen()
    die_with_parent()
    ignore_closed_output()
    try:
        with importing():
            from runner.agent.join import take_part
            from runner.agent.node import Node
            from runner.runs.attempt import Attempt
            from runner.storage import Location

        return take_part(Attempt(Location.of(run), int(attempt)), Node.from_environment(), stop)
    except RunnerError as error:
        print(error, file=sys.stderr)
        return Exit.BAD_INPUT
    except Exception as error:
        if not isinstance(error, OSError):
            traceback.print_exc()
        print(f"The job for {run} broke: {type(error).__name__}: {error}", file=sys.stderr)
        return CRASHED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
