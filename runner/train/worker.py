"""The process that torchrun starts for each rank: python -m runner.train.worker RUN ATTEMPT SCRATCH."""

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
_STEP_MEMORY_ADVICE = (
    "Lower train.micro_batch, turn on train.activation_checkpointing or shard with parallel.type; "
    "runner resume --set accepts all of these."
)
_SAVE_MEMORY_ADVICE = "A checkpoint is copied into host memory: raise resources.memory, or shard with parallel.type."
_MEMORY_ADVICE = {
    Activity.STARTING: "Shard with parallel.type or lower precision.frozen. runner check --model estimates the need.",
    Activity.LOADING: "Lower data.workers or train.micro_batch, or raise resources.memory and resources.shared_memory.",
    Activity.SAVING: _SAVE_MEMORY_ADVICE,
    # The host memory for checkpoints is reserved right after the first step, while logging.
    Activity.LOGGING: _SAVE_MEMORY_ADVICE,
    Activity.SAMPLING: "Ask for smaller samples in [sample], or resume with --set unset=sample.",
}


def work(attempt: Attempt, scratch: Scratch, rank: int) -> Outcome:
    """Train as one rank, and return how that ended. Every exception becomes an Outcome."""
    session, activity = None, scratch.register_rank(rank)
    try:
        with importing():
            from runner.distributed.world import World
            from runner.train.session import Session

        session = Session(attempt, scratch, World.join(attempt.spec.manifest.parallel, activity))
        # Until `listen`, a signal simply ends the process, which has no progress to lose.
        return Outcome(rank, session.train(StopFlag().listen()), time.time())
    except BaseException as error:
        return _failure(
            error, rank, activity, unsaved=session is not None and session.loop.steps_done > session.first_step
        )


def _failure(error: BaseException, rank: int, activity: ActivityTracker, *, unsaved: bool) -> Outcome:
    """Describe an exception for the supervisor, which decides from the Outcome whether to restart."""
    if isinstance(error, RunnerError):
        return Outcome(rank, error.exit_code, time.time(), str(error), unsaved=unsaved)
    cause = f"Rank {rank} failed: {type(error).__name__}: {str(error).strip()}"
    if isinstance(error, StoreError) or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        retry = isinstance(error, StoreError)
        return Outcome(rank, Exit.FAILED, time.time(), f"Rank {rank} failed: {error}", retry=retry, unsaved=unsaved)
    if _OUT_OF_MEMORY.search(cause):
        cause += f"\nIt ran out of memory. {_MEMORY_ADVICE.get(activity.doing, _STEP_MEMORY_ADVICE)}"
        return Outcome(rank, Exit.FAILED, time.time(), cause, traceback.format_exc(), unsaved=unsaved)
    # A broken collective is usually only the consequence of another rank's failure.
    echo = isinstance(error, RuntimeError) and bool(_BROKEN_COLLECTIVE.search(cause))
    trace = traceback.format_exc()
    return Outcome(rank, Exit.FAILED, time.time(), cause, trace, retry=True, unsaved=unsaved, echo=echo)


def main(run: str, attempt: str, scratch_folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.register(signal.SIGUSR1)
    die_with_parent()
    scratch = Scratch(Path(scratch_folder))
    outcome = work(Attempt(Location.of(run), int(attempt)), scratch, int(os.environ["RANK"]))
    try:
        scratch.record_outcome(outcome)
    except OSError as error:
        print(f"{outcome.cause}\nThe temporary folder cannot be written: {error}")
    sys.stdout.flush()
    sys.stderr.flush()
    # Everything has been written. A normal exit could wait forever on a collective whose peers are gone.
    os._exit(outcome.exit_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
