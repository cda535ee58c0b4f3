"""Validation rules that depend on the pipeline's family, which only a worker knows."""

from __future__ import annotations

import inspect

from runner.diffusion.config import frame_count_errors, pixel_size_errors
from runner.diffusion.family import Family
from runner.hub.lora import matches
from runner.plugin import Buckets, ConfigErrors, File, Manifest, Row, Spec, Unreadable, UserError, listing, model_of
from runner.recipes.diffusers.config import Denoising, DiffusersModel, PipelineSampling


def require(errors: ConfigErrors) -> None:
    """Raise one `UserError` for all of these mistakes, if there are any."""
    if lines := [f"{key}: {message}" for key, message in errors]:
        raise UserError(f"These settings do not suit the pipeline:\n{listing(lines)}")


def reference_limit(model: DiffusersModel, family: Family) -> int:
    """Return how many reference images a row may have."""
    return family.reference_counts.start if model.references is None else model.references


def reference_files(row: Row, model: DiffusersModel, family: Family) -> list[File]:
    """Return the row's reference images, or raise `Unreadable` if it has too many or too few."""
    files, counts = row.get("control", []), family.reference_counts
    if len(files) < counts.start:
        raise Unreadable("has no control image to edit. Give it in a `control` column, or with data.beside.control")
    if len(files) > counts[-1]:
        raise Unreadable(f"has {len(files)} in its control column, but a {family.layout.class_name} takes {counts[-1]}")
    if len(files) > reference_limit(model, family):
        raise Unreadable(f"has control images. To train on them, set model.references = {len(files)}")
    return files


def model_errors(model: DiffusersModel, buckets: Buckets, family: Family) -> ConfigErrors:
    """Yield the mistakes in `[model]` and `[data.buckets]`."""
    name, counts, augment = family.layout.class_name, family.reference_counts, model.augment
    if not family.takes_text:
        yield from _unused("model", model, ("trigger", "text_dtype"), f"a {name} reads no text")
        yield from _unused("model.augment", augment, ("tag_orders", "drop_caption"), f"a {name} reads no text")
    if not family.vae:
        yield from _unused("model", model, ("vae_dtype",), f"a {name} has no VAE")
    if family.frames == 1:
        yield from _unused("model", model, ("pixel_frames", "fps"), f"a {name} makes images")
        yield from _unused("model.augment", augment, ("windows",), f"a {name} makes images")
        yield from _unused("data.buckets", buckets, ("frames",), f"a {name} makes images")
    else:
        most = model.pixel_frames or family.frames
        yield from frame_count_errors("model.pixel_frames", most, family.temporal_factor)
        for count in buckets.frames:
            yield from frame_count_errors("data.buckets.frames", count, family.temporal_factor)
            if count > most:
                yield "data.buckets.frames", f"found {count}, but clips are cut to model.pixel_frames = {most}."
    if len(family.layout.denoisers) == 1:
        yield from _unused("model", model, ("single_file_2",), f"{model.pretrained} has one denoiser")
    if (references := reference_limit(model, family)) not in counts:
        allowed = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0] or "none"
        yield "model.references", f"found {references}, but a {name} takes {allowed}."
    elif references and augment.flip:
        yield "model.augment.flip", "would mirror a target but not its references. Turn it off."
    if size := family.fixed_size:
        reason = f"this {name} makes only {size[0]} by {size[1]} pixels"
        yield from _unused("data.buckets", buckets, ("sizes", "base"), reason)
        yield from _unused("model.augment", augment, ("resolutions",), reason)
    elif buckets.stride and buckets.stride % family.size_multiple:
        yield "data.buckets.stride", f"found {buckets.stride}; a {name} takes multiples of {family.size_multiple}."
    else:
        for bucket in buckets.sizes:
            yield from pixel_size_errors("data.buckets.sizes", bucket, family.size_multiple)


def objective_errors(spec: Denoising, family: Family) -> ConfigErrors:
    """Yield the mistakes in `[objective]`."""
    if not family.takes_guidance:
        yield from _unused("objective", spec, ("guidance",), "this denoiser is not given a guidance scale")
    if (family.density if spec.density == "auto" else spec.density) == "uniform":
        yield from _unused("objective", spec, ("logit_mean", "logit_std"), 'the density is "uniform"')


def expert_errors(spec: Denoising, manifest: Manifest, boundary: float) -> ConfigErrors:
    """Yield an error if `objective.timesteps` reaches one of two experts in which nothing trains."""
    targets, only = manifest.lora.targets if manifest.lora else [], manifest.train.only
    if not (targets if manifest.lora else only):
        return
    (low, high), network = spec.timesteps, model_of(manifest, DiffusersModel).build_on_meta()
    trained = {
        name.partition(".")[0]
        for name, _ in network.named_parameters()
        if matches(name, only) or matches(name.rpartition(".")[0], targets)
    }
    for expert, is_reached, others in (
        ("transformer", high > boundary, [0.0, boundary]),
        ("transformer_2", low < boundary, [boundary, 1.0]),
    ):
        if is_reached and trained and expert not in trained:
            yield (
                "objective.timesteps",
                f"reaches the expert {expert}, in which nothing trains. Set it to {others}, to train only the other "
                f"one, or add layers of {expert} to {'lora.targets' if manifest.lora else 'train.only'}.",
            )


def sampler_errors(spec: PipelineSampling, family: Family) -> ConfigErrors:
    """Yield the mistakes in `[sample]`."""
    name, takes = family.layout.class_name, inspect.signature(family.layout.pipeline_class.__call__).parameters
    arguments = {"guidance": family.guidance_argument, "width": "width", "frames": "num_frames", "fps": "num_frames"}
    absent = [
        key for key, argument in (arguments | {"image": "image", "images": "image"}).items() if argument not in takes
    ]
    yield from _unused("sample", spec, (*absent, *(() if family.vae else ("tiled",))), f"a {name} has no such input")
    if not (family.takes_text and family.takes_negative_prompt):
        yield from _unused("sample", spec, ("negative_prompt",), f"this {name} has no unconditional branch")
    if len(spec.more_references) >= max(1, family.reference_counts[-1]):
        yield "sample.more_references", f"has too many entries for a {name}."
    if spec.width and spec.height:
        yield from pixel_size_errors("sample.width", (spec.width, spec.height), family.size_multiple)
    if spec.frames:
        yield from frame_count_errors("sample.frames", spec.frames, family.temporal_factor)
    if spec.steps and spec.steps > (most := family.scheduler["num_train_timesteps"]):
        yield "sample.steps", f"found {spec.steps}, but the scheduler has {most} timesteps."


def _unused(table: str, spec: Spec, keys: tuple[str, ...], reason: str) -> ConfigErrors:
    """Yield an error for each of these keys that is not at its default."""
    for key in keys:
        if getattr(spec, key) != type(spec).model_fields[key].get_default(call_default_factory=True):
            yield f"{table}.{key}", f"would do nothing, since {reason}. Remove it."
