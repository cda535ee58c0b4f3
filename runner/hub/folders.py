"""A network as diffusers saves it: config.json, and weights in one file or in several with an index."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from runner.errors import UserError, listing
from runner.hub.files import WeightsFile, open_weights
from runner.hub.revisions import PretrainedFolder
from runner.hub.serialization import write_streamed
from runner.hub.weights import ChainedWeights, RenamedWeights, WeightSource, batches
from runner.storage import Location

STEM = "diffusion_pytorch_model"
SHARD_BYTES = 10 * 10**9
_INDEX = f"{STEM}.safetensors.index.json"


def require_config(folder: PretrainedFolder, own: Mapping[str, Any], table: str) -> None:
    """A size that changes no tensor's shape would otherwise load silently."""
    theirs = folder.json()
    if found := [
        f"{k} is {theirs[k]} there and {value} here" for k, value in own.items() if theirs.get(k) not in (None, value)
    ]:
        raise UserError(f"{table} does not fit the config.json of {folder}:\n{listing(found)}")


def read_folder(folder: PretrainedFolder, renamed: Mapping[str, str]) -> WeightSource:
    return with_our_names(_weights(folder), renamed)


def with_our_names(source: WeightSource, renamed: Mapping[str, str]) -> WeightSource:
    back = {theirs: ours for ours, theirs in renamed.items()}
    return RenamedWeights(source, {_with_parts(name, back): name for name in source.meta_tensors})


def _weights(folder: PretrainedFolder) -> WeightSource:
    if folder.has(_INDEX):
        files = index.get("weight_map") if isinstance(index := folder.json(_INDEX), dict) else None
        if not isinstance(files, dict) or not all(isinstance(n, str) and "/" not in n for n in files.values()):
            raise UserError(f"{folder}/{_INDEX} has no weight_map, or one that names files outside its folder.")
        names = sorted(set(files.values()))
        return ChainedWeights(*(WeightsFile(Location.of(folder.file(name))) for name in names))
    pickled = not folder.has(f"{STEM}.safetensors") and folder.has(f"{STEM}.bin")
    return open_weights(Location.of(folder.file(f"{STEM}.bin" if pickled else f"{STEM}.safetensors")))


def write_folder(out: Location, config: dict[str, Any], weights: WeightSource, renamed: Mapping[str, str]) -> None:
    """Each shard is streamed, so it is never whole in memory."""
    weights = RenamedWeights(weights, {_with_parts(name, renamed): name for name in sorted(weights.meta_tensors)})
    shards = list(batches(weights.meta_tensors, SHARD_BYTES))
    files: dict[str, str] = {}
    # An earlier export's index would win over a new single file. Without a config, half an export does not load.
    for name in ("config.json", _INDEX):
        (out / name).remove()
    for number, shard in enumerate(shards, 1):
        name = f"{STEM}{f'-{number:05}-of-{len(shards):05}' if len(shards) > 1 else ''}.safetensors"
        write_streamed(RenamedWeights(weights, {key: key for key in shard}), {"format": "pt"}, out / name)
        files |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        size = sum(meta.nbytes for meta in weights.meta_tensors.values())
        (out / _INDEX).write_json({"metadata": {"total_size": size}, "weight_map": files}, durable=True)
    (out / "config.json").write_json(config, durable=True)


def _with_parts(name: str, others: Mapping[str, str]) -> str:
    return ".".join(others.get(part, part) for part in name.split("."))
