"""What torchrun starts for each rank: python -m runner.train.worker RUN ATTEMPT SCRATCH."""

import errno
import faulthandler
import os
import re
import signal
import sys
import time
import traceback
from pathlib import Path

from runner.activity import Activity, ActivityTracker
from runner.errors import Exit, RunnerError
from runner.processes import StopFlag, die_with_parent, importing
from runner.remote import StoreError
from runner.runs.attempt import Attempt
from runner.runs.scratch import Outcome, Scratch
from runner.storage import Location

_BROKEN_COLLECTIVE = re.compile(r"gloo|NCCL|Dist\w*Error|PeerFailed|Connection (closed|reset)", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|(can't|cannot) allocate memory|ALLOC_FAILED|bad_alloc", re.I)
_IN_A_STEP = (
    "Lower train.micro_batch, turn on train.activation_checkpointing or shard with parallel.type; "
    "runner resume --set takes them all."
)
_FOR_SAVING = "A checkpoint is copied into host memory: raise resources.memory, or shard with parallel.type."
_LESS_MEMORY = {
    Activity.STARTING: "Shard with parallel.type or lower precision.frozen. runner check --model estimates the need.",
    Activity.LOADING: "Lower data.workers or train.micro_batch, or raise resources.memory and resources.shared_memory.",
    Activity.SAVING: _FOR_SAVING,
    # That memory is reserved just after the first step.
    Activity.LOGGING: _FOR_SAVING,
    Activity.SAMPLING: "Ask for smaller samples in [sample], or resume with --set unset=sample.",
}


def work(attempt: Attempt, scratch: Scratch, rank: int) -> Outcome:
    session, activity = None, scratch.announce(rank)
    try:
        with importing():
            from runner.distributed.world import World
            from runner.train.session import Session

        session = Session(attempt, scratch, World.join(attempt.spec.manifest.parallel, activity))
        # Until here a signal simply ends the process, which has nothing to lose.
        return Outcome(rank, session.train(StopFlag().listen()), time.time())
    except BaseException as error:
        return _failure(error, rank, activity, unsaved=session is not None and session.loop.done > session.first_step)


def _failure(error: BaseException, rank: int, activity: ActivityTracker, *, unsaved: bool) -> Outcome:
    if isinstance(error, RunnerError):
        return Outcome(rank, error.exit_code, time.time(), str(error), unsaved=unsaved)
    cause = f"Rank {rank} failed: {type(error).__name__}: {str(error).strip()}"
    if isinstance(error, StoreError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        retry = isinstance(error, StoreError)
        return Outcome(rank, Exit.FAILED, time.time(), f"Rank {rank} failed: {error}", retry=retry, unsaved=unsaved)
    if _OUT_OF_MEMORY.search(cause):
        cause += f"\nIt ran out of memory. {_LESS_MEMORY.get(activity.doing, _IN_A_STEP)}"
        return Outcome(rank, Exit.FAILED, time.time(), cause, traceback.format_exc(), unsaved=unsaved)
    echo = isinstance(error, RuntimeError) and bool(_BROKEN_COLLECTIVE.search(cause))
    return Outcome(rank, Exit.FAILED, time.time(), cause, traceback.format_exc(), True, unsaved, echo)


def main(run: str, attempt: str, scratch_folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.register(signal.SIGUSR1)
    die_with_parent()
    scratch = Scratch(Path(scratch_folder))
    outcome = work(Attempt(Location.of(run), int(attempt)), scratch, int(os.environ["RANK"]))
    try:
        scratch.conclude(outcome)
    except OSError as error:
        print(f"{outcome.cause}\nThe temporary folder cannot be written: {error}")
    sys.stdout.flush()
    sys.stderr.flush()
    # All is written. An orderly exit could wait for ever on a collective whose peers are gone.
    os._exit(outcome.exit_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
