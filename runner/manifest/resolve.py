"""From a manifest file and options to a `RunSpec`, earlier stages included."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from runner.errors import UserError
from runner.manifest.kinds import ModelSpec, SamplerSpec
from runner.manifest.layers import Layer, ManifestError, Merged, Problem, option_layer, read_layers, shown
from runner.manifest.runspec import RunSpec
from runner.manifest.schema import Manifest
from runner.manifest.validate import validate

MAX_STAGES = 16


def resolve(path: str | os.PathLike[str], sets: Sequence[str] = (), set_all: Sequence[str] = ()) -> RunSpec:
    """`sets` reach the last stage, except for `launch.*`; `set_all` reach every stage. Both are `KEY=VALUE`."""
    problems: list[Problem] = []
    everywhere = option_layer("--set-all", set_all, problems)
    last = option_layer("--set", sets, problems)
    launch_only = {key: table for key, table in last.table.items() if key == "launch"}
    earlier = [everywhere, Layer(last.source, last.folder, launch_only, last.typed)]

    def stage(file: str, options: list[Layer], later: tuple[str, ...]) -> RunSpec:
        merged = Merged(Manifest, [*read_layers(file), *options])
        merged.table.setdefault("name", Path(file).stem)
        manifest = _validated(merged, problems)
        init = vars(manifest).get("init")
        if init is None or "source" not in vars(init) or not init.is_stage:
            return RunSpec(manifest)

        chain = (*later, os.path.realpath(file))
        if os.path.realpath(init.source) in chain or len(chain) >= MAX_STAGES:
            names = " -> ".join(map(shown, (*chain, init.source)))
            problems.append(merged.problem(("init", "from"), f"the stages loop or exceed {MAX_STAGES}: {names}"))
            return RunSpec(manifest)
        if not os.path.exists(init.source):
            problems.append(merged.problem(("init", "from"), f"{shown(init.source)} does not exist"))
            return RunSpec(manifest)
        parent = stage(init.source, earlier, chain)
        with contextlib.suppress(*([AttributeError] if problems else [])):
            for key, message in manifest.model.conflicts_with_parent(parent.manifest.model):
                problems.append(merged.problem(("model", *key.split(".")), message))
        return RunSpec(manifest, parent)

    try:
        spec = stage(os.fspath(path), [everywhere, last], ())
    except ManifestError as error:
        raise ManifestError([*problems, *error.problems]) from None
    if problems:
        raise ManifestError(problems)
    return spec


def amend(spec: RunSpec, sets: Sequence[str]) -> RunSpec:
    """A stored run's spec with `--set` options laid over it."""
    problems: list[Problem] = []
    stored = Layer("the run's settings", "", spec.manifest.dump())
    manifest = _validated(Merged(Manifest, [stored, option_layer("--set", sets, problems)]), problems)
    if problems:
        raise ManifestError(problems)
    return RunSpec(manifest, spec.parent)


def resolve_sampler(manifest: Manifest, inputs: Sequence[str]) -> SamplerSpec:
    """The run's sampler with `--input` options laid over it. An empty value puts an input back to its default."""
    if manifest.sample is None and manifest.model.default_sampler is None:
        raise UserError(f'The model "{manifest.model.type}" has no sampler.')
    stored = manifest.sample.dump() if manifest.sample else {"type": manifest.model.default_sampler}
    problems: list[Problem] = []
    given = option_layer("--input", inputs, problems)
    for key, value in list(given.table.items()):
        if key in SamplerSpec.model_fields:
            problems.append(Problem("--input", key, "is no input. See runner sample --help."))
        elif value == "" and key in SamplerSpec.concrete(stored).model_fields:
            del given.table[key]
            stored.pop(key, None)
    if problems:
        raise ManifestError(problems)
    sampler, problems = validate(SamplerSpec, Merged(SamplerSpec, [Layer("[sample]", "", stored), given]), manifest)
    if problems:
        raise ManifestError(problems)
    return sampler


def _validated(merged: Merged, problems: list[Problem]) -> Manifest:
    sample, model = merged.table.get("sample"), merged.table.get("model")
    if isinstance(sample, dict) and "type" not in sample:
        try:
            sample["type"] = ModelSpec.concrete(model if isinstance(model, dict) else {}).default_sampler
        except UserError:
            # The model's own mistake is reported, and without a model there is no telling what its sampler takes.
            del merged.table["sample"]
    manifest, found = validate(Manifest, merged)
    problems.extend(found)
    return manifest
