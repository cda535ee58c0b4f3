"""Keeps secrets that are written in a manifest out of the run store.

They reach the workers as `launch.secrets` do, through the submission's environment. A resume takes them from its own
environment, or else from the manifest file.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from runner import credentials
from runner.errors import UserError
from runner.manifest.layers import Merged, read_layers
from runner.manifest.resolve import MAX_STAGES
from runner.manifest.runspec import RunSpec
from runner.plugin import Manifest
from runner.plugin.config.launch import looks_secret
from runner.plugin.config.spec import settings
from runner.runs.run import Run

_CONNECTION_STRING = re.compile(r"(^|[; ])(password|pwd|accountkey|sharedaccess\w+)=|^Bearer ", re.IGNORECASE)
_BOOLEAN_VALUES = ("", "0", "1", "true", "false", "yes", "no", "on", "off")


def withhold(spec: RunSpec) -> tuple[RunSpec, dict[str, str]]:
    """Return a spec that is safe to store, and the values of its secrets by variable name.

    Secret-looking entries of `launch.env` and placeholders for credentials in URLs are listed in `launch.secrets`.
    """
    parent, values = withhold(spec.parent) if spec.parent else (None, {})
    launch = spec.manifest.launch
    moved = _secret_variables(launch.env)
    if differing := [name for name, value in moved.items() if values.get(name, value) != value]:
        raise UserError(f"launch.env.{differing[0]} looks secret, so all stages share one value. Make them equal.")
    manifest = spec.manifest.with_values("launch", env={k: v for k, v in launch.env.items() if k not in moved})
    stage_secrets = moved | credentials.split(manifest.dump())[1]
    # Drop old placeholders, since their URLs may have been replaced. `stage_secrets` has those still in use.
    named = [name for name in launch.secrets if not credentials.PLACEHOLDER.fullmatch(name)]
    manifest = manifest.with_values("launch", secrets=list(dict.fromkeys([*named, *stage_secrets])))
    return replace(spec, manifest=manifest, parent=parent), values | stage_secrets


def recover(run: Run, spec: RunSpec) -> dict[str, str]:
    """Return the run's secrets that are missing from the environment, as far as its manifest file still has them."""
    missing = {name for stage in spec.stages() for name in stage.manifest.launch.secrets} - os.environ.keys()
    found: dict[str, str] = {}
    if missing:
        # Earlier releases stored secrets in the attempt records, so look there too.
        stored = [attempt.record["spec"]["manifest"] for attempt in run.attempts()]
        for table in (*stored, *reversed(_manifest_tables(spec.file))):
            found |= secrets_in(table)
    return {name: value for name, value in found.items() if name in missing}


def revealed(spec: RunSpec) -> RunSpec:
    """Return the spec with the credential placeholders in its URLs filled in from the environment."""
    stored = spec.dump()
    return spec if (filled := credentials.reveal(stored)) == stored else replace(RunSpec.load(filled), file=spec.file)


def require_secrets(manifest: Manifest) -> None:
    """Raise if a URL still has a credential placeholder, or if a variable in `launch.secrets` is not set."""
    for key, value, _ in settings(manifest):
        if key != ("launch", "secrets") and (names := credentials.PLACEHOLDER.findall(str(value))):
            raise UserError(
                f"{'.'.join(key)} is {value}, since credentials are not stored. "
                f"Give the whole URL again with --set, or export the credential as {names[0]}."
            )
    if missing := [name for name in manifest.launch.secrets if name not in os.environ]:
        raise UserError(f"launch.secrets names {', '.join(missing)}, which this environment lacks. Export it first.")


@contextlib.contextmanager
def exported(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables while the block runs."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _secret_variables(variables: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: str(value)
        for name, value in variables.items()
        if isinstance(value, str)
        and value.lower() not in _BOOLEAN_VALUES
        and (looks_secret(name) or _CONNECTION_STRING.search(value) or credentials.split(value)[1])
    }


def secrets_in(table: dict[str, Any]) -> dict[str, str]:
    """Return the secrets that a manifest's raw table holds, by variable name."""
    variables = launch.get("env") if isinstance(launch := table.get("launch"), dict) else None
    return credentials.split(table)[1] | _secret_variables(variables if isinstance(variables, dict) else {})


def _manifest_tables(file: str | None) -> list[dict[str, Any]]:
    """Return the merged tables of a manifest file and of its earlier stages. Files that no longer load are skipped."""
    tables: list[dict[str, Any]] = []
    with contextlib.suppress(UserError):
        while file and len(tables) < MAX_STAGES:
            tables.append(Merged(Manifest, read_layers(file)).table)
            source = init.get("from") if isinstance(init := tables[-1].get("init"), dict) else None
            is_stage = isinstance(source, str) and source.endswith(".toml")
            file = os.path.join(getattr(source, "folder", ""), str(source)) if is_stage else None
    return tables
