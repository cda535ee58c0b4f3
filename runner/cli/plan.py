"""The summary of a stage's settings that `check` and `launch` print."""

import shlex

from runner.credentials import redact
from runner.manifest.layers import display_path
from runner.plugin import Manifest
from runner.plugin.config.script import ScriptManifest


def describe(manifest: Manifest) -> list[str]:
    """Return a few lines on a stage's length, data, batch size, parallelism and optimizers, with any warnings."""
    if isinstance(manifest, ScriptManifest):
        return _describe_script(manifest)
    train, parallel = manifest.train, manifest.parallel
    length = f"{train.steps} steps" if train.steps else f"{train.epochs:g} epochs"
    batch, accumulation, idle = f"batch {train.global_batch} in the largest micro-batches that fit", "", 0
    if not train.micro_batch_is_auto:
        accumulation_steps = -(-train.micro_batches // parallel.data_size)
        batch, accumulation = (
            f"batch {train.global_batch} = {train.micro_batches} x {train.micro_batch}",
            f"accumulation {accumulation_steps}, ",
        )
        idle = accumulation_steps * parallel.data_size - train.micro_batches
    start = "pretrained weights" if manifest.model.is_pretrained else "scratch"
    if manifest.init:
        start = display_path(manifest.init.source) if "/" in manifest.init.source else manifest.init.source
    strategy = parallel.type + (f", {parallel.sequence} ranks per sequence" if parallel.sequence > 1 else "")
    lines = [
        f"{manifest.name}: {length} of {manifest.objective.type} on {display_path(manifest.data.uri)}, from {start}",
        f"  {batch}, processes {parallel.world_size} "
        f"({strategy}, {manifest.launch.on}), {accumulation}restarts {manifest.launch.restarts}",
        *(
            f"  {name}: {network.optimizer.type} with learning rate {network.optimizer.lr:g}, "
            f"{network.schedule.type} schedule"
            for name, network in manifest.trained_networks().items()
        ),
    ]
    if idle:
        lines.append(
            f"  Note: the micro-batches do not divide evenly among the processes, so {idle} of every "
            f"{train.micro_batches + idle} forward passes are padding. Another train.micro_batch may be faster."
        )
    if manifest.lora and manifest.init is None and not manifest.model.is_pretrained:
        lines.append(
            "  Warning: [lora] freezes a base model that has random weights, so it will learn little. "
            "Load pretrained weights with init.from or the model's pretrained key, or remove [lora]."
        )
    return lines


def _describe_script(manifest: ScriptManifest) -> list[str]:
    script, launch = manifest.script, manifest.launch
    arguments = redact(script.arguments("OUTPUT_FOLDER"))
    lines = [
        f"{manifest.name}: {shlex.join([display_path(script.path), *arguments])}",
        f"  processes {manifest.parallel.world_size} ({launch.on}), restarts {launch.restarts}",
        "  Saving to $RUNNER_OUTPUT_DIR, and resuming exactly from there, are up to the script.",
    ]
    if any("RUNNER_OUTPUT_DIR" in argument for argument in arguments):
        lines.append("  Warning: variables in arguments are not expanded. Pass the folder with script.output_option.")
    return lines
