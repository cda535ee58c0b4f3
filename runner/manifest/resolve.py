"""Resolves a manifest file and its overrides into a `RunSpec`, including any earlier stages."""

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
from runner.manifest.layers import Layer, ManifestError, Merged, Problem, display_path, option_layer, read_layers
from runner.manifest.runspec import RunSpec
from runner.manifest.sweep import sweep_layers
from runner.manifest.validate import validate
from runner.plugin import Manifest, ModelSpec, SamplerSpec, Spec
from runner.plugin.config.launch import Launch
from runner.plugin.config.lora import ADAPTER_FILE_KEYS
from runner.plugin.config.script import ScriptManifest

MAX_STAGES = 16


def resolve(path: str | os.PathLike[str], sets: Sequence[str] = (), set_all: Sequence[str] = ()) -> RunSpec:
    """Load and validate a manifest that describes a single run.

    `sets` and `set_all` are `KEY=VALUE` overrides. `set_all` applies to every stage. `sets` applies only to the last
    stage, except for `launch.*` keys, which apply to every stage. Invalid settings raise one `UserError` that lists
    them all.
    """
    spec, *others = resolve_sweep(path, sets, set_all)
    if others:
        raise UserError(
            f"{display_path(os.fspath(path))} has a [sweep], but a single run is needed. Add --set unset=sweep."
        )
    return spec


def resolve_sweep(path: str | os.PathLike[str], sets: Sequence[str] = (), set_all: Sequence[str] = ()) -> list[RunSpec]:
    """Like `resolve`, but return one spec per combination in `[sweep]`, or a single spec if there is no sweep.

    A sweep applies only to the last stage.
    """
    problems: list[Problem] = []
    all_stages = option_layer("--set-all", set_all, problems)
    last = option_layer("--set", sets, problems)
    earlier, read = [all_stages, _launch_only(last)], functools.cache(read_layers)

    def stage(file: str, options: list[Layer], later: tuple[str, ...]) -> RunSpec:
        merged = Merged(Manifest, [*read(file), *options])
        if merged.table.pop("sweep", None) is not None and later:
            problems.append(merged.problem(("sweep",), "only the last stage can be swept."))
        merged.table.setdefault("name", Path(file).stem)
        manifest = _validated(merged, problems)
        script = vars(manifest).get("script")
        if (program := getattr(script, "path", "")).startswith("/") and not os.path.isfile(program):
            problems.append(merged.problem(("script", "path"), f"{display_path(program)} does not exist"))
        init = vars(manifest).get("init")
        if init is None or "source" not in vars(init):
            return RunSpec(manifest)
        if not init.is_stage:
            open_keys = _unstated(ADAPTER_FILE_KEYS, merged.table) if init.is_file else ()
            return RunSpec(manifest, open_lora_keys=open_keys)

        chain = (*later, os.path.realpath(file))
        if os.path.realpath(init.source) in chain or len(chain) >= MAX_STAGES:
            names = " -> ".join(map(display_path, (*chain, init.source)))
            problems.append(merged.problem(("init", "from"), f"stages form a cycle or exceed {MAX_STAGES}: {names}"))
            return RunSpec(manifest)
        if not os.path.exists(init.source):
            problems.append(merged.problem(("init", "from"), f"{display_path(init.source)} does not exist"))
            return RunSpec(manifest)
        if any("script" in layer.table for layer in read(init.source)):
            remedy = "Launch it on its own, and name a file of weights that it wrote."
            problems.append(merged.problem(("init", "from"), f"a script job cannot be an earlier stage. {remedy}"))
            return RunSpec(manifest)
        parent = stage(init.source, earlier, chain)
        with contextlib.suppress(*([AttributeError] if problems else [])):
            for key, message in manifest.model.conflicts_with_parent(parent.manifest.model):
                problems.append(merged.problem(("model", *key.split(".")), message))
            for key, message in init.conflicts_with_stage(parent.manifest):
                problems.append(merged.problem(("init", key), message))
        return RunSpec(manifest, parent)

    try:
        options = [all_stages, last]
        swept = sweep_layers(Merged(Manifest, [*read(os.fspath(path)), *options]), options)
        specs = [
            stage(os.fspath(path), run_options, ())
            for run_options in [[*options, layer] for layer in swept] or [options]
        ]
    except ManifestError as error:
        raise ManifestError([*problems, *error.problems]) from None
    if problems:
        raise ManifestError(problems)
    return [replace(spec, file=os.path.abspath(os.path.expanduser(path))) for spec in specs]


def amend(spec: RunSpec, sets: Sequence[str], set_all: Sequence[str] = (), *, stages: bool = False) -> RunSpec:
    """Apply overrides to a stored run's spec. With `stages`, also apply them to earlier stages that have yet to run."""
    problems: list[Problem] = []
    all_stages, last = option_layer("--set-all", set_all, problems), option_layer("--set", sets, problems)

    def amended(stage: RunSpec, options: list[Layer]) -> RunSpec:
        stored = Layer(f"the settings of {stage.manifest.name}", "", stage.manifest.dump())
        manifest = _validated(Merged(Manifest, [stored, *options]), problems)
        if problems:
            return stage
        if isinstance(manifest, ScriptManifest):
            return replace(stage, manifest=manifest)
        open_keys = stage.open_lora_keys if manifest.init and manifest.init.is_file else ()
        stage = replace(stage, open_lora_keys=_unstated(open_keys, *(layer.table for layer in options)))
        if not stages:
            return replace(stage, manifest=manifest)
        if not (manifest.init and manifest.init.is_stage):
            parent = None
        elif stage.parent and stage.manifest.init and stage.manifest.init.source == manifest.init.source:
            parent = amended(stage.parent, [all_stages, _launch_only(last)])
        else:
            parent = resolve(manifest.init.source, [s for s in sets if s.strip().startswith("launch")], set_all)
        return replace(stage, manifest=manifest, parent=parent)

    result = amended(spec, [all_stages, last])
    if problems:
        raise ManifestError(problems)
    return result


def with_lora_settings(spec: RunSpec, values: dict[str, Any], source: str) -> RunSpec:
    """Return the spec with its open `[lora]` keys set, and validated again. Errors name `source` as their origin."""
    problems: list[Problem] = []
    layers = [
        Layer(f"the settings of {spec.manifest.name}", "", spec.manifest.dump()),
        Layer(source, "", {"lora": values}),
    ]
    manifest = _validated(Merged(Manifest, layers), problems)
    if problems:
        raise ManifestError(problems)
    return replace(spec, manifest=manifest, open_lora_keys=())


def _unstated(keys: Sequence[str], *tables: dict[str, Any]) -> tuple[str, ...]:
    """Return those of these keys of `[lora]` that none of the manifest tables sets."""
    stated = {key for table in tables if isinstance(lora := table.get("lora"), dict) for key in lora}
    return tuple(key for key in keys if key not in stated)


class _LaunchOnly(Spec):
    launch: Launch = Field(default_factory=Launch)


def resolve_launch(sets: Sequence[str]) -> Launch:
    """Build a `[launch]` table from `--set` options only, for building an image without a manifest."""
    problems: list[Problem] = []
    parsed, found = validate(_LaunchOnly, Merged(_LaunchOnly, [option_layer("--set", sets, problems)]))
    if problems or found:
        raise ManifestError([*problems, *found])
    return parsed.launch


def _launch_only(options: Layer) -> Layer:
    table = {key: table for key, table in options.table.items() if key == "launch"}
    return Layer(options.source, options.folder, table, options.raw_text)


def resolve_sampler(manifest: Manifest, inputs: Sequence[str], prompts: Sequence[str] = ()) -> SamplerSpec:
    """Return the run's sampler config with the `--input` options applied. An empty value restores a default.

    `prompts` replace the manifest's prompts, in which case the manifest's per-prompt inputs are dropped too.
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
            problems.append(Problem("--input", key, "cannot be set with --input. See runner sample --help."))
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
    """Validate merged layers as a manifest, with the model's default types, and append any errors to `problems`."""
    if "script" in merged.table:
        return _validated_script(merged, problems)
    sample, model = merged.table.get("sample"), merged.table.get("model")
    with contextlib.suppress(UserError):
        default = ModelSpec.concrete(model if isinstance(model, dict) else {}).default_objective
        if default and isinstance(objective := merged.table.setdefault("objective", {}), dict):
            objective.setdefault("type", default)
    if isinstance(sample, dict) and "type" not in sample:
        try:
            sample["type"] = ModelSpec.concrete(model if isinstance(model, dict) else {}).default_sampler
        except UserError:
            # The error in [model] is reported anyway, and without a model the sampler's valid keys are unknown.
            del merged.table["sample"]
    manifest, found = validate(Manifest, merged)
    problems.extend(found)
    return manifest


def _validated_script(merged: Merged, problems: list[Problem]) -> Manifest:
    merged.table_type = ScriptManifest
    options = script.get("options") if isinstance(script := merged.table["script"], dict) else None
    # The script gets a value from --set as it was typed: 1.10 must not become 1.1.
    for name, value in options.items() if isinstance(options, dict) else ():
        if not isinstance(value, str | bool | list | dict):
            merged.use_raw_text(("script", "options", name))
    manifest, found = validate(ScriptManifest, merged)
    problems.extend(found)
    return manifest
