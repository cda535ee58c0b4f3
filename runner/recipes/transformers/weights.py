"""Translates weights between transformers' files and the network, a few tensors at a time.

`from_pretrained` does this with the whole model in memory: it renames tensors, stacks the experts of a mixture, and
drops obsolete ones. These sources apply transformers' own rules for that on demand. They also transpose the weights of
`Conv1D` layers, which are linear layers in our network.
"""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from runner.plugin import ChainedWeights, RenamedWeights, Shard, Shards, UserError, WeightSource, read_tensors
from runner.recipes.transformers.architecture import Architecture
from runner.recipes.transformers.model import conv1d_layers

Tensors = dict[str, Tensor]
Conversion = tuple[list[str], Callable[[Tensors], Tensors]]
"""The names of some tensors, and a function that turns them into others."""

_OLD_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$")
"""The causal masks that old checkpoints of GPT-2 and its like hold."""


class _Converted:
    """A `WeightSource` with the results of conversions, whose shapes it finds by running them on meta tensors."""

    def __init__(self, source: WeightSource, conversions: Iterable[Conversion]) -> None:
        self._source, self._conversions = source, list(conversions)
        self.meta_tensors: Tensors = {}
        self._conversion_of: dict[str, int] = {}
        for number, (names, convert) in enumerate(self._conversions):
            self.meta_tensors |= (results := convert({name: source.meta_tensors[name] for name in names}))
            self._conversion_of |= dict.fromkeys(results, number)
        self.meta_tensors = {name: meta.contiguous() for name, meta in self.meta_tensors.items()}

    def fill(self, targets: Shards) -> None:
        for number in sorted({self._conversion_of[name] for name in targets}):
            names, convert = self._conversions[number]
            results = convert(read_tensors(self._source, {name: self._source.meta_tensors[name] for name in names}))
            for name in results.keys() & targets.keys():
                targets[name].copy_from(Shard.whole(results[name].contiguous()))


def from_published(source: WeightSource, architecture: Architecture) -> WeightSource:
    """Return the tensors of transformers' files as our network has them. Unknown ones keep their names."""
    network = architecture.meta_network
    rules, state = get_model_conversion_mapping(network), network.state_dict()
    renamings, converters = ([r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter))
    renamed: dict[str, str] = {}
    collected: dict[str, dict[str, str]] = defaultdict(dict)
    for key in sorted(source.meta_tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, network.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if pattern is not None and name in state:
            collected[name][key] = pattern
        elif name in state or not _is_obsolete(network, name):
            renamed[name] = key
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    conversions = [
        (list(keys), partial(_convert, by_pattern[next(iter(keys.values()))], name, keys, network))
        for name, keys in collected.items()
    ]
    weights = ChainedWeights(RenamedWeights(source, renamed), _Converted(source, conversions))
    return _transposed(_tied_once(weights, network), network)


def to_published(source: WeightSource, architecture: Architecture) -> WeightSource:
    """Return our network's tensors as `save_pretrained` writes them."""
    network = architecture.meta_network
    source = _transposed(source, network)
    if not get_model_conversion_mapping(network, add_legacy=False):
        return source
    # The tensors that one rule joins are always in the same block.
    blocks: dict[str, list[str]] = defaultdict(list)
    for name in source.meta_tensors:
        blocks[found[0] if (found := re.match(r".*?\.\d+\.", name)) else name.rpartition(".")[0]].append(name)
    return _Converted(source, [(names, partial(revert_weight_conversion, network)) for names in blocks.values()])


def optional_names(architecture: Architecture) -> list[str]:
    """Name the tensors that files may leave out because the model computes them, such as sinusoidal positions."""
    network = architecture.meta_network
    patterns, tied = network._keys_to_ignore_on_load_missing or (), {n for group in tied_names(network) for n in group}
    return [name for name in network.state_dict() if name not in tied and any(re.search(p, name) for p in patterns)]


def tied_names(network: Any) -> list[list[str]]:
    """Return the names of each parameter that has several, the one that checkpoints use first."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, parameter in network.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    return [group for group in names.values() if len(group) > 1]


def _convert(converter: Any, name: str, patterns: Mapping[str, str], network: Any, tensors: Tensors) -> Tensors:
    converter = copy.deepcopy(converter)
    for key, pattern in patterns.items():
        converter.add_tensor(name, key, pattern, tensors[key])
    results = converter.convert(name, model=network, config=network.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def _is_obsolete(network: Any, name: str) -> bool:
    report = SimpleNamespace(missing_keys=set(), unexpected_keys={name})
    network._adjust_missing_and_unexpected_keys(report)
    return not report.unexpected_keys or bool(_OLD_BUFFERS.search(name))


def _tied_once(source: WeightSource, network: Any) -> WeightSource:
    """List each tied parameter under its first name, whichever of its names the files use."""
    names = {name: name for name in source.meta_tensors}
    for group in tied_names(network):
        if not (present := [names.pop(name) for name in group if name in names]):
            continue
        first, *others = present
        names[group[0]] = first
        for other in others:
            if not torch.equal(
                *read_tensors(source, {key: source.meta_tensors[key] for key in (first, other)}).values()
            ):
                raise UserError(
                    f"The model's config ties {other} to {first}, but its files hold different values for them. "
                    "Set model.config.tie_word_embeddings = false."
                )
    return RenamedWeights(source, names)


def _transposed(source: WeightSource, network: Any) -> WeightSource:
    names = {f"{layer}.weight" for layer in conv1d_layers(network)} & source.meta_tensors.keys()

    def transpose(tensors: Tensors) -> Tensors:
        return {name: tensor.t() for name, tensor in tensors.items()}

    return ChainedWeights(_Converted(source, [([name], transpose) for name in sorted(names)]), source)
