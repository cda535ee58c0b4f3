"""From a manifest file and options to a `RunSpec`, earlier stages included."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from runner.errors import UserError
from runner.manifest.layers import Layer, ManifestError, Merged, Problem, option_layer, read_layers, shown
from runner.manifest.runspec import RunSpec
from runner.manifest.sweep import sweep_layers
from runner.manifest.validate import validate
from runner.plugin import Manifest, ModelSpec, SamplerSpec, Spec
from runner.plugin.config.launch import Launch

MAX_STAGES = 16


def resolve(path: str | os.PathLike[str], sets: Sequence[str] = (), set_all: Sequence[str] = ()) -> RunSpec:
    """`sets` reach the last stage, except for `launch.*`; `set_all` reach every stage. Both are `KEY=VALUE`."""
    spec, *others = resolve_sweep(path, sets, set_all)
    if others:
        raise UserError(f"{shown(os.fspath(path))} has a [sweep], and this takes one run. Add --set unset=sweep.")
    return spec


def resolve_sweep(path: str | os.PathLike[str], sets: Sequence[str] = (), set_all: Sequence[str] = ()) -> list[RunSpec]:
    """One for each combination of the `[sweep]`, which reaches the last stage. Without one there is one run."""
    problems: list[Problem] = []
    everywhere = option_layer("--set-all", set_all, problems)
    last = option_layer("--set", sets, problems)
    earlier, read = [everywhere, _launch_only(last)], functools.cache(read_layers)

    def stage(file: str, options: list[Layer], later: tuple[str, ...]) -> RunSpec:
        merged = Merged(Manifest, [*read(file), *options])
        if merged.table.pop("sweep", None) is not None and later:
            problems.append(merged.problem(("sweep",), "an earlier stage is one run. Sweep the last."))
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
            for key, message in init.conflicts_with_stage(parent.manifest):
                problems.append(merged.problem(("init", key), message))
        return RunSpec(manifest, parent)

    try:
        options = [everywhere, last]
        swept = sweep_layers(Merged(Manifest, [*read(os.fspath(path)), *options]), options)
        specs = [stage(os.fspath(path), own, ()) for own in [[*options, layer] for layer in swept] or [options]]
    except ManifestError as error:
        raise ManifestError([*problems, *error.problems]) from None
    if problems:
        raise ManifestError(problems)
    return [replace(spec, file=os.path.abspath(os.path.expanduser(path))) for spec in specs]


def amend(spec: RunSpec, sets: Sequence[str], set_all: Sequence[str] = (), *, stages: bool = False) -> RunSpec:
    """A stored run's spec with options laid over it, and with `stages` over the earlier stages that are yet to run."""
    problems: list[Problem] = []
    everywhere, last = option_layer("--set-all", set_all, problems), option_layer("--set", sets, problems)

    def amended(stage: RunSpec, options: list[Layer]) -> RunSpec:
        stored = Layer(f"the settings of {stage.manifest.name}", "", stage.manifest.dump())
        manifest = _validated(Merged(Manifest, [stored, *options]), problems)
        if problems or not stages:
            return replace(stage, manifest=manifest)
        if not (manifest.init and manifest.init.is_stage):
            parent = None
        elif stage.parent and stage.manifest.init and stage.manifest.init.source == manifest.init.source:
            parent = amended(stage.parent, [everywhere, _launch_only(last)])
        else:
            parent = resolve(manifest.init.source, [s for s in sets if s.strip().startswith("launch")], set_all)
        return replace(stage, manifest=manifest, parent=parent)

    result = amended(spec, [everywhere, last])
    if problems:
        raise ManifestError(problems)
    return result


class _LaunchAlone(Spec):
    launch: Launch = Field(default_factory=Launch)


def resolve_launch(sets: Sequence[str]) -> Launch:
    """A `[launch]` table from options alone, for building an image without a manifest."""
    problems: list[Problem] = []
    alone, found = validate(_LaunchAlone, Merged(_LaunchAlone, [option_layer("--set", sets, problems)]))
    if problems or found:
        raise ManifestError([*problems, *found])
    return alone.launch


def _launch_only(options: Layer) -> Layer:
    table = {key: table for key, table in options.table.items() if key == "launch"}
    return Layer(options.source, options.folder, table, options.typed)


def resolve_sampler(manifest: Manifest, inputs: Sequence[str], prompts: Sequence[str] = ()) -> SamplerSpec:
    """The run's sampler with `--input` options laid over it. An empty value puts an input back to its default.

    `prompts` replace the run's own, and then the inputs that were given for each of those are dropped.
    """
    if manifest.sample is None and manifest.model.default_sampler is None:
        raise UserError(f'The model "{manifest.model.type}" has no sampler.')
    stored: dict[str, Any] = manifest.sample.dump() if manifest.sample else {"type": manifest.model.default_sampler}
    if prompts:
        stored = {key: value for key, value in stored.items() if key not in SamplerSpec.concrete(stored).per_prompt}
        stored["prompts"] = list(prompts)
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
