"""How a script's ranks and nodes end together, and what their exit codes mean."""

from __future__ import annotations

import signal
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from runner.agent.workers import describe_exit
from runner.errors import Exit
from runner.runs.scratch import Outcome

Reason = Literal["stop", "failure"]
_HANDLED_SIGTERM = (Exit.FINISHED, Exit.STOPPED, 128 + signal.SIGTERM)


@dataclass
class Ending:
    """Why the script has to end on all nodes. Unlike runner's own workers, its ranks do not tell each other."""

    here: Reason | None = None
    """Set by this node, and passed on to the others."""
    elsewhere: Reason | None = None


def rank_outcome(rank: int, code: int, time: float, terminated_for: Reason | None) -> Outcome:
    """Interpret a rank's exit code, given why it was sent SIGTERM, if it was."""
    if terminated_for is None and code == 0:
        return Outcome(rank, Exit.FINISHED, time)
    if terminated_for == "stop" and code in _HANDLED_SIGTERM:
        return Outcome(rank, Exit.STOPPED, time)
    if terminated_for == "stop" and code == -signal.SIGTERM:
        cause = "The script did not handle SIGTERM, so it ended without saving."
        return Outcome(rank, Exit.STOPPED, time, cause, unsaved=True)
    cause = f"{'After SIGTERM, rank' if terminated_for else 'Rank'} {rank} of the script {describe_exit(code)}"
    return Outcome(rank, Exit.FAILED, time, cause, retry=True, echo=terminated_for is not None)


def combined(outcomes: Iterable[Outcome]) -> Outcome:
    """Return the outcome that stands for those of several ranks or nodes. It has finished only if they all have."""

    def precedence(outcome: Outcome) -> tuple[int, float]:
        if outcome.exit_code == Exit.FINISHED:
            return 4, outcome.time
        if outcome.exit_code == Exit.STOPPED:
            # A rank that SIGTERM killed outright breaks its peers' collectives, which explains their errors.
            return 1 if outcome.unsaved else 3, outcome.time
        return 2 if outcome.echo else 0, outcome.time

    return min(outcomes, key=precedence)
