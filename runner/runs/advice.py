"""Advice for a run whose loss has diverged."""

from __future__ import annotations

from runner.runs.run import Run


def divergence_advice(run: Run, blow_ups: list[dict[str, int]]) -> list[str]:
    """Return a rollback command, with a lower learning rate, for each divergence that has an earlier checkpoint.

    `blow_ups` comes from the run's status. The suggested learning rate is the latest lower one that an earlier attempt
    used, or else half the current one.
    """
    *earlier_lrs, current_lr = (attempt.record["spec"]["manifest"]["optimizer"]["lr"] for attempt in run.attempts())
    lower_lr = next((lr for lr in reversed(earlier_lrs) if lr < current_lr), current_lr / 2)
    fix = ("--set", f"optimizer.lr={lower_lr:g}", "--allow-change")
    return [
        f"The loss blew up at step {blow_up['step']}. The checkpoint of step {step} predates that and has been kept. "
        f"Roll back to it with: {run.command('resume', '--step', step, *fix)}"
        for blow_up in blow_ups
        if (step := blow_up["checkpoint"])
    ]
