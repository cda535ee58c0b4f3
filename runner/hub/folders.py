"""Read and write Hugging Face model folders: config.json, plus one weights file or several with an index."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from runner.errors import UserError, listing
from runner.hub.files import open_weights
from runner.hub.revisions import PretrainedFolder
from runner.hub.serialization import write_streamed
from runner.hub.weights import ChainedWeights, RenamedWeights, WeightSource, batches
from runner.storage import Location

STEM = "diffusion_pytorch_model"
SHARD_BYTES = 10 * 10**9
"""An export larger than this is split into several files."""
_WEIGHT_FILES = (f"{STEM}.safetensors", "model.safetensors", f"{STEM}.bin", "pytorch_model.bin")


def require_config(folder: PretrainedFolder, own: Mapping[str, Any], table: str) -> None:
    """Raise `UserError` if a value in `own` differs from the one in the folder's config.json.

    This catches settings that change no tensor's shape, with which the weights would otherwise load without an error.
    Keys that config.json omits or sets to null are not compared. `table` names the manifest table in the message, as in
    "[model]".
    """
    config = folder.json()
    if differences := [
        f"{key} is {config[key]} in config.json and {value} in the manifest"
        for key, value in own.items()
        if config.get(key) not in (None, value)
    ]:
        raise UserError(f"{table} does not match the config.json of {folder}:\n{listing(differences)}")


def read_folder(folder: PretrainedFolder, renamed: Mapping[str, str]) -> WeightSource:
    """Return the folder's weights as a `WeightSource`, under our module's parameter names.

    See `with_our_names` for `renamed`.
    """
    return with_our_names(read_pretrained(folder), renamed)


def with_our_names(source: WeightSource, renamed: Mapping[str, str]) -> WeightSource:
    """Return `source` with its tensor names translated to our module's names.

    `renamed` maps a dot-separated part of our names to the part that the files use, as in `{"norm_added_q":
    "norm_add_q"}`. Pass `{}` if the names are the same.
    """
    inverse = {stored: ours for ours, stored in renamed.items()}
    return RenamedWeights(source, {_rename_parts(name, inverse): name for name in source.meta_tensors})


def with_published_names(source: WeightSource, renamed: Mapping[str, str]) -> WeightSource:
    """Return `source` with our names translated to those of the files. This is the inverse of `with_our_names`."""
    return RenamedWeights(source, {_rename_parts(name, renamed): name for name in sorted(source.meta_tensors)})


def read_pretrained(folder: PretrainedFolder) -> WeightSource:
    """Return the weights of a diffusers or transformers model, under their names in its files.

    Files are downloaded if necessary, and tensors are read on demand. Safetensors files are preferred to `.bin` ones.
    """
    for name in _WEIGHT_FILES:
        if folder.has(index_name := f"{name}.index.json"):
            files = index.get("weight_map") if isinstance(index := folder.json(index_name), dict) else None
            if not isinstance(files, dict) or not all(isinstance(n, str) and "/" not in n for n in files.values()):
                raise UserError(f"{folder}/{index_name} has no weight_map, or one that names files outside its folder.")
            return ChainedWeights(*(open_weights(Location.of(folder.file(n))) for n in sorted(set(files.values()))))
        if folder.has(name):
            return open_weights(Location.of(folder.file(name)))
    # `has` is also False when the hub cannot be reached, so the download's own error may be the one that matters.
    try:
        return open_weights(Location.of(folder.file(_WEIGHT_FILES[0])))
    except UserError as error:
        raise UserError(f"{error} Nor could any of these be read: {', '.join(_WEIGHT_FILES[1:])}.") from error


def require_folder(out: Location) -> None:
    """Raise `UserError` if an export that is a folder would go where a file is."""
    if out.is_local and os.path.exists(out.uri) and not os.path.isdir(out.uri):
        raise UserError(f"This format is a folder, but {out} is a file.")


def write_folder(
    out: Location, config: dict[str, Any], weights: WeightSource, renamed: Mapping[str, str], stem: str = STEM
) -> None:
    """Write `config` and `weights` into the folder `out`, in diffusers' layout, or transformers' if `stem` is "model".

    `renamed` is the same mapping as for `read_folder`. Each file is streamed, so it is never fully in memory.
    """
    weights = with_published_names(weights, renamed)
    shards = list(batches(weights.meta_tensors, SHARD_BYTES))
    files: dict[str, str] = {}
    # Loaders would prefer an earlier export's index to a new single file. config.json is removed first and written
    # last, so that an interrupted export cannot be loaded.
    index = f"{stem}.safetensors.index.json"
    # transformers, unlike diffusers, would prefer an earlier single file to a new index.
    for name in ("config.json", index, *[f"{stem}.safetensors"] * (len(shards) > 1)):
        (out / name).remove()
    for number, shard in enumerate(shards, 1):
        name = f"{stem}{f'-{number:05}-of-{len(shards):05}' if len(shards) > 1 else ''}.safetensors"
        write_streamed(RenamedWeights(weights, {key: key for key in shard}), {"format": "pt"}, out / name)
        files |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        size = sum(meta.nbytes for meta in weights.meta_tensors.values())
        (out / index).write_json({"metadata": {"total_size": size}, "weight_map": files}, durable=True)
    (out / "config.json").write_json(config, durable=True)


def _rename_parts(name: str, replacements: Mapping[str, str]) -> str:
    """Return `name` with each dot-separated part replaced, if it has a replacement."""
    return ".".join(replacements.get(part, part) for part in name.split("."))
