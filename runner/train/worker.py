"""What torchrun starts for each rank: python -m runner.train.worker RUN ATTEMPT SCRATCH."""

import os
import re
import sys
import time
import traceback
from pathlib import Path

from runner.errors import Exit, RunnerError
from runner.processes import StopFlag, die_with_parent
from runner.runs.attempt import Attempt
from runner.runs.scratch import Outcome, Scratch
from runner.storage import Location

_BROKEN_COLLECTIVE = re.compile(r"gloo|NCCL|Dist\w*Error|Connection (closed|reset)", re.IGNORECASE)
_OUT_OF_MEMORY = "Lower train.micro_batch or turn on train.activation_checkpointing; runner resume --set takes both."


def work(attempt: Attempt, scratch: Scratch, rank: int) -> Outcome:
    session = None
    try:
        from runner.parallel.world import World
        from runner.train.session import Session

        session = Session(attempt, scratch, World.join(attempt.spec.manifest.parallel))
        # Until here a signal simply ends the process, which has nothing to lose.
        return Outcome(rank, session.train(StopFlag().listen()), time.time())
    except BaseException as error:
        unsaved = session is not None and session.loop.done > session.first_step
        if isinstance(error, RunnerError):
            return Outcome(rank, error.exit_code, time.time(), str(error), unsaved=unsaved)
        out_of_memory = type(error).__name__ == "OutOfMemoryError"
        cause = f"Rank {rank} failed: {type(error).__name__}: {str(error).strip()}"
        cause += f"\n{_OUT_OF_MEMORY}" if out_of_memory else ""
        echo = isinstance(error, RuntimeError) and bool(_BROKEN_COLLECTIVE.search(cause))
        return Outcome(rank, Exit.FAILED, time.time(), cause, traceback.format_exc(), not out_of_memory, unsaved, echo)


def main(run: str, attempt: str, scratch_folder: str) -> None:
    die_with_parent()
    rank, scratch = int(os.environ["RANK"]), Scratch(Path(scratch_folder))
    scratch.announce(rank)
    outcome = work(Attempt(Location.of(run), int(attempt)), scratch, rank)
    scratch.conclude(outcome)
    sys.stdout.flush()
    sys.stderr.flush()
    # All is written. An orderly exit could wait for ever on a collective whose peers are gone.
    os._exit(outcome.exit_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
