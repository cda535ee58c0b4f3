"""What to tell the user of a run whose loss has blown up."""

from __future__ import annotations

from runner.runs.run import Run


def divergence_advice(run: Run, blow_ups: list[dict[str, int]]) -> list[str]:
    """A line for each blow-up in the run's status that has a checkpoint from before it."""
    *earlier, now = (attempt.record["spec"]["manifest"]["optimizer"]["lr"] for attempt in run.attempts())
    lower = next((rate for rate in reversed(earlier) if rate < now), now / 2)
    fix = ("--set", f"optimizer.lr={lower:g}", "--allow-change")
    return [
        f"The loss blew up at step {blow_up['step']}. The checkpoint of step {step} is from before that, and is kept. "
        f"Roll back to it with: {run.command('resume', '--step', step, *fix)}"
        for blow_up in blow_ups
        if (step := blow_up["checkpoint"])
    ]
