"""Which settings may change on resume, and when two runs count as the same stage."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from runner.credentials import redact
from runner.errors import UserError, listing
from runner.plugin import Manifest
from runner.plugin.config.spec import Change, Key, settings

_LENGTHS = ("train.steps", "train.epochs")
_MAY_HOLD_SECRETS = ("launch.env.", "launch.kubernetes.pod_patch.", "launch.slurm.options")
_PLACES = re.compile(r"init\.from|data(\.mix\..+)?\.(uri|root|validation|beside\..+\.folder)")


@dataclass(frozen=True)
class Difference:
    key: str
    old: Any
    new: Any
    change: Change

    def __str__(self) -> str:
        old, new = ("unset" if v is None else shown_value(self.key, json.dumps(v)) for v in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"


def shown_value(key: str, text: str) -> str:
    """A setting's value for a message or a report. No list of names could tell which variables are secret."""
    return "(not shown)" if key.startswith(_MAY_HOLD_SECRETS) and text not in ("", "[]") else redact(text)


def differences(old: Manifest, new: Manifest) -> list[Difference]:
    before, after = ({".".join(key): (redact(v), change) for key, v, change in settings(m)} for m in (old, new))
    found = []
    for key in before | after:
        was, now = (side[key][0] if key in side else None for side in (before, after))
        if was != now:
            change = (after.get(key) or before[key])[1]
            if key in _LENGTHS and was and now and now > was:
                change = Change.OPERATIONAL
            # Data counts by its contents, which a resume compares.
            if key.startswith("data.") and _PLACES.fullmatch(key) and (key.endswith(".root") or (was and now)):
                change = Change.OPERATIONAL
            # The checkpoint holds an EMA or it does not, and its optimiser state is of one type.
            if (key.startswith("ema.") and None in (old.ema, new.ema)) or key.endswith("optimizer.type"):
                change = Change.STRUCTURAL
            found.append(Difference(key, was, now, change))
    return found


def refuse_unless_allowed(found: list[Difference], run_id: str, *, allow_change: bool) -> None:
    structural = [str(d) for d in found if d.change is Change.STRUCTURAL]
    bending = [str(d) for d in found if d.change is Change.TRAJECTORY and not allow_change]
    messages = []
    if structural:
        messages.append(
            f"These settings shape what the checkpoint holds, so they cannot change on resume:\n{listing(structural)}\n"
            f'Launch a new run with them. Where these weights fit its model, init.from = "{run_id}" starts from them.'
        )
    if bending:
        messages.append(f"These settings change what the run learns:\n{listing(bending)}\nAdd --allow-change to go on.")
    if messages:
        raise UserError("\n".join(messages))


def defining_settings(manifest: Manifest) -> dict[str, Any]:
    """What decides a run's result, apart from its data and parent, which count by content and not by place."""
    stored, found = manifest.dump(stored=True), {}
    for key, value, change in settings(manifest):
        # A key that a later release adds must not make a finished stage look different.
        if change is not Change.OPERATIONAL and value is not None and _holds(stored, key):
            found[".".join(key)] = redact(value)
    found.pop("data.reader_version", None)
    for name in manifest.data.mix:
        found.pop(f"data.mix.{name}.reader_version", None)
    return {key: value for key, value in found.items() if not _PLACES.fullmatch(key)}


def _holds(table: dict[str, Any], key: Key) -> bool:
    return not key or (key[0] in table and _holds(table[key[0]], key[1:]))
