"""The agent's entry point. Launchers reach it with `python -m runner.launch.job RUN ATTEMPT` on every node.

It needs nothing from the submitting machine except the run store.
"""

import sys
import traceback

from runner.errors import Exit, RunnerError
from runner.processes import StopFlag, die_with_parent, importing
from runner.streams import ignore_closed_output

CRASHED = 70
"""Exit code for a crash of the agent itself, such as an unreachable store. Unlike a failed run, it may be retried."""


def main(run: str, attempt: str) -> int:
    # Install the handlers before any slow import: PID 1 of a container ignores signals that it has no handler for.
    stop = StopFlag().listen()
    die_with_parent()
    ignore_closed_output()
    try:
        with importing():
            from runner.agent.join import join_job
            from runner.agent.node import Node
            from runner.runs.attempt import Attempt
            from runner.storage import Location

        return join_job(Attempt(Location.of(run), int(attempt)), Node.from_environment(), stop)
    except RunnerError as error:
        print(error, file=sys.stderr)
        return Exit.BAD_INPUT
    except Exception as error:
        if not isinstance(error, OSError):
            traceback.print_exc()
        print(f"The job for {run} crashed: {type(error).__name__}: {error}", file=sys.stderr)
        return CRASHED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
