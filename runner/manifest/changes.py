"""Compares manifests, to decide which changes a resume allows and when two runs are the same stage."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from runner.credentials import redact
from runner.errors import UserError, listing
from runner.plugin import Manifest
from runner.plugin.config.script import ScriptManifest
from runner.plugin.config.spec import Change, Key, Spec, settings

LENGTH_KEYS = ("train.steps", "train.epochs")
_MAY_HOLD_SECRETS = ("launch.env.", "launch.kubernetes.pod_patch.", "launch.slurm.options")
_LOCATION_KEYS = re.compile(r"init\.from|data(\.mix\..+)?\.(uri|root|validation|beside\..+\.folder)")


@dataclass(frozen=True)
class Difference:
    """A setting that differs between two manifests. `change` says what that means for a resume."""

    key: str
    old: Any
    new: Any
    change: Change

    def __str__(self) -> str:
        old, new = ("unset" if v is None else shown_value(self.key, json.dumps(v)) for v in (self.old, self.new))
        return f"{self.key}: {old} -> {new}"


def shown_value(key: str, text: str) -> str:
    """Return a setting's value for display, hidden or redacted if it may be secret.

    All environment variables are hidden, because their names do not reliably show which ones are secret.
    """
    return "(not shown)" if key.startswith(_MAY_HOLD_SECRETS) and text not in ("", "[]") else redact(text)


def differences(old: Manifest, new: Manifest) -> list[Difference]:
    """Return every setting that differs between two manifests."""
    before, after = ({".".join(key): (redact(v), change) for key, v, change in settings(m)} for m in (old, new))
    found = []
    for key in before | after:
        old_value, new_value = (side[key][0] if key in side else None for side in (before, after))
        if old_value != new_value:
            change = (after.get(key) or before[key])[1]
            if key in LENGTH_KEYS and old_value and new_value and new_value > old_value:
                change = Change.OPERATIONAL
            # Data is identified by its contents, which a resume compares separately, so it may move.
            if (
                key.startswith("data.")
                and _LOCATION_KEYS.fullmatch(key)
                and (key.endswith(".root") or (old_value and new_value))
            ):
                change = Change.OPERATIONAL
            # Adding or removing the EMA, or changing the optimizer type, changes which tensors a checkpoint has.
            if (key.startswith("ema.") and None in (old.ema, new.ema)) or key.endswith("optimizer.type"):
                change = Change.STRUCTURAL
            found.append(Difference(key, old_value, new_value, change))
    return found


def with_kept_settings(new: Manifest, stored: Manifest, *, unless_stated: bool) -> Manifest:
    """Return `new` with the settings that a run keeps from its start, for a resume that starts from a manifest.

    Their defaults have changed between releases. With `unless_stated`, a value that the manifest gives wins.
    """

    def kept(table: Spec, old: Spec | None, key: str) -> dict[str, Any]:
        is_kept = hasattr(table, key) and hasattr(old, key) and not (unless_stated and key in table.model_fields_set)
        return {key: getattr(old, key)} if is_kept else {}

    if isinstance(new, ScriptManifest) or isinstance(stored, ScriptManifest):
        return new
    mix = {
        name: source.model_copy(update=kept(source, stored.data.mix.get(name), "reader_version"))
        for name, source in new.data.mix.items()
    }
    new = new.with_values("data", mix=mix, **kept(new.data, stored.data, "reader_version"))
    return new.with_values("objective", **kept(new.objective, stored.objective, "drop_in_eval"))


def refuse_unless_allowed(found: list[Difference], run_id: str, *, allow_change: bool) -> None:
    """Raise `UserError` for structural changes, and for changes to the result unless `allow_change` is set."""
    structural = [str(d) for d in found if d.change is Change.STRUCTURAL]
    trajectory = [str(d) for d in found if d.change is Change.TRAJECTORY and not allow_change]
    messages = []
    if structural:
        messages.append(
            "These settings determine the structure of the checkpoint, so they cannot change on resume:\n"
            f"{listing(structural)}\n"
            f'Launch a new run instead. If the weights fit the new model, start from them with init.from = "{run_id}".'
        )
    if trajectory:
        messages.append(
            f"These changes affect the result of training:\n{listing(trajectory)}\nAdd --allow-change to accept them."
        )
    if messages:
        raise UserError("\n".join(messages))


def defining_settings(manifest: Manifest) -> dict[str, Any]:
    """Return the settings that determine a run's result, by dotted key.

    The locations of the data and of the parent are excluded, because those are identified by their contents.
    """
    stored, found = manifest.dump(stored=True), {}
    for key, value, change in settings(manifest):
        # Use only the keys of the stored form, so that a key added in a later release does not make a finished stage
        # look different.
        if change is not Change.OPERATIONAL and value is not None and _has_key(stored, key):
            found[".".join(key)] = redact(value)
    found.pop("data.reader_version", None)
    for name in () if isinstance(manifest, ScriptManifest) else manifest.data.mix:
        found.pop(f"data.mix.{name}.reader_version", None)
    return {key: value for key, value in found.items() if not _LOCATION_KEYS.fullmatch(key)}


def _has_key(table: dict[str, Any], key: Key) -> bool:
    return not key or (key[0] in table and _has_key(table[key[0]], key[1:]))
