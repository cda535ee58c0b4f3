"""Keeps the secrets that a manifest states out of the run store.

They travel as `launch.secrets` do, through the environment of the submission. A resume takes them from its own
environment, or else from the manifest.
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
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off")


def withhold(spec: RunSpec) -> tuple[RunSpec, dict[str, str]]:
    """The spec with its secret variables and its URLs' placeholders named in `launch.secrets`, and their values."""
    parent, values = withhold(spec.parent) if spec.parent else (None, {})
    launch = spec.manifest.launch
    moved = _secret_variables(launch.env)
    if differing := [name for name, value in moved.items() if values.get(name, value) != value]:
        raise UserError(f"launch.env.{differing[0]} looks secret, so all stages share one value. Make them equal.")
    manifest = spec.manifest.with_values("launch", env={k: v for k, v in launch.env.items() if k not in moved})
    own = moved | credentials.split(manifest.dump())[1]
    # The placeholder of a URL that has been replaced since is needed no more.
    named = [name for name in launch.secrets if not credentials.PLACEHOLDER.fullmatch(name)]
    manifest = manifest.with_values("launch", secrets=list(dict.fromkeys([*named, *own])))
    return replace(spec, manifest=manifest, parent=parent), values | own


def recover(run: Run, spec: RunSpec) -> dict[str, str]:
    """Those of a stored run's secrets that the environment lacks, as far as its manifest still states them."""
    missing = {name for stage in spec.stages() for name in stage.manifest.launch.secrets} - os.environ.keys()
    found: dict[str, str] = {}
    if missing:
        # Earlier releases stored them.
        stored = [attempt.record["spec"]["manifest"] for attempt in run.attempts()]
        for table in (*stored, *reversed(_stated_tables(spec.file))):
            found |= _secrets_in(table)
    return {name: value for name, value in found.items() if name in missing}


def revealed(spec: RunSpec) -> RunSpec:
    """With the placeholders in its URLs filled in from the environment."""
    stored = spec.dump()
    return spec if (whole := credentials.reveal(stored)) == stored else replace(RunSpec.load(whole), file=spec.file)


def require_secrets(manifest: Manifest) -> None:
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
        and value.lower() not in _SWITCHES
        and (looks_secret(name) or _CONNECTION_STRING.search(value) or credentials.split(value)[1])
    }


def _secrets_in(table: dict[str, Any]) -> dict[str, str]:
    variables = launch.get("env") if isinstance(launch := table.get("launch"), dict) else None
    return credentials.split(table)[1] | _secret_variables(variables if isinstance(variables, dict) else {})


def _stated_tables(file: str | None) -> list[dict[str, Any]]:
    """The manifest's merged tables, then those of its earlier stages. It may have changed or gone since."""
    tables: list[dict[str, Any]] = []
    with contextlib.suppress(UserError):
        while file and len(tables) < MAX_STAGES:
            tables.append(Merged(Manifest, read_layers(file)).table)
            source = init.get("from") if isinstance(init := tables[-1].get("init"), dict) else None
            is_stage = isinstance(source, str) and source.endswith(".toml")
            file = os.path.join(getattr(source, "folder", ""), str(source)) if is_stage else None
    return tables
