"""An adapter that another tool trained: the `[lora]` settings that it needs, and its tensors in a run's shapes."""

from __future__ import annotations

import glob
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import UserError, listing
from runner.hub.lora import (
    DORA_MAGNITUDE,
    LOKR_W1,
    LOKR_W2,
    LOKR_W2_A,
    LOKR_W2_B,
    LORA_A,
    LORA_B,
    adapters_by_layer,
    is_adapter,
    matches,
)
from runner.hub.weights import InMemoryWeights, WeightSource, read_tensors
from runner.models.lora import adaptable_layers, targeted_layers
from runner.models.meta_device import blocks_of, build_on_meta
from runner.models.meta_model import MetaModel
from runner.models.random_init import RandomInit
from runner.plugin import MAIN, Lora, Manifest, ModelSpec

_METHODS = {
    frozenset({LORA_A, LORA_B}): "lora",
    frozenset({LORA_A, LORA_B, DORA_MAGNITUDE}): "dora",
    frozenset({LOKR_W1, LOKR_W2}): "lokr",
    frozenset({LOKR_W1, LOKR_W2_A, LOKR_W2_B}): "lokr",
}
_FROM_THE_FILE = "Remove that key, and it is taken from the file."


@dataclass(frozen=True)
class ImportedAdapter:
    """What `ModelSpec.import_adapter` found in a file. The file's scale is multiplied into the tensors."""

    method: str
    layers: dict[str, dict[str, Tensor]]
    """The tensors of each adapted layer, by suffix."""
    others: dict[str, Tensor]
    """The file's remaining tensors."""

    @classmethod
    def read(cls, file: WeightSource, model: ModelSpec) -> ImportedAdapter | None:
        """Return the file's adapter, or None if the model finds none in it."""
        if (source := model.import_adapter(file)) is None:
            return None
        tensors = read_tensors(source, {name: meta.float() for name, meta in source.meta_tensors.items()})
        layers = adapters_by_layer(tensors)
        if incomplete := [layer for layer, parts in layers.items() if frozenset(parts) not in _METHODS]:
            raise UserError(f"these layers lack some of their adapter's tensors:\n{listing(incomplete, 10)}")
        methods = sorted({_METHODS[frozenset(parts)] for parts in layers.values()})
        if len(methods) != 1:
            raise UserError(f"the file must hold adapters of one method, but has {' and '.join(methods) or 'none'}.")
        return cls(methods[0], layers, {name: tensor for name, tensor in tensors.items() if not is_adapter(name)})

    def settings(self, manifest: Manifest, keys: Collection[str]) -> dict[str, Any]:
        """Return this adapter's values for these keys of `[lora]`. Raise `UserError` if another key contradicts it."""
        network, lora, model = build_on_meta(manifest, MAIN), manifest.lora or Lora(), manifest.model
        blocks = blocks_of(manifest, MAIN, network)
        modules = adaptable_layers(network, convolutions=True, method=self.method)
        shapes = {name: network.get_parameter(f"{name}.weight").shape for name in modules}
        own = self._restricted_to(shapes, manifest, "is not in the model, or cannot have an adapter")
        if "targets" not in keys and lora.targets:
            targeted = {name: shape for name, shape in shapes.items() if matches(name, lora.targets)}
            own = own._restricted_to(targeted, manifest, "is not among lora.targets")
        values: dict[str, Any] = {
            "method": own.method,
            "rank": own._rank(),
            "convolutions": any(not isinstance(modules[name], nn.Linear) for name in own.layers),
            "share_fused": own._first_unshared(model) is None,
            "factor": own._factor(shapes, None),
        }
        if values["convolutions"] and "convolutions" not in keys and not lora.convolutions:
            raise UserError(f"the file adapts convolutions, but lora.convolutions is false. {_FROM_THE_FILE}")
        values = {key: value for key, value in values.items() if key in keys}
        lora = lora.model_copy(update=values)
        own._require_fit(lora, model, shapes)
        if "targets" in keys:
            is_default = own.layers.keys() == set(targeted_layers(network, blocks, lora, model))
            values["targets"] = [] if is_default else _patterns(own.layers, modules)
        return values

    def fitted(self, main: MetaModel, manifest: Manifest) -> WeightSource:
        """Return the tensors in the shapes and at the scale of the run's own adapters.

        A smaller rank is padded with a new adapter's values, which add nothing to the output but can train.
        """
        if (lora := manifest.lora) is None:
            raise UserError("the file holds an adapter, but there is no [lora] table. Add an empty one.")
        self._require_method(lora)
        stored = {key.removeprefix(f"{MAIN}/"): meta for key, meta in (main.changing | main.frozen).items()}
        expected = adapters_by_layer(stored)
        shapes = {layer: stored[f"{layer}.weight"].shape for layer in expected if f"{layer}.weight" in stored}
        own = self._restricted_to(shapes, manifest, "is not in the model, or not among lora.targets")
        own._require_fit(lora, manifest.model, shapes)

        def group(layer: str) -> str:
            return (lora.share_fused and manifest.model.adapter_of(layer)) or layer

        downs = {group(layer): parts[LORA_A] for layer, parts in own.layers.items() if LORA_A in parts}
        tensors, new = dict(own.others), RandomInit(manifest, {})
        for layer, metas in expected.items():
            # A shared A is stored under its first layer, which the file may leave out.
            given = own.layers.get(layer, {}) | ({LORA_A: downs[group(layer)]} if group(layer) in downs else {})
            if LOKR_W2 in metas and LOKR_W2_A in given:
                given[LOKR_W2] = given[LOKR_W2_A] @ given[LOKR_W2_B]
            for suffix in metas.keys() & given.keys():
                tensor = given[suffix] / lora.scale if suffix in (LORA_B, LOKR_W1) else given[suffix]
                if tensor.numel() < metas[suffix].numel():
                    (padded,) = read_tensors(new, {f"{MAIN}/{layer}{suffix}": metas[suffix]}).values()
                    rows, columns = tensor.flatten(1).shape
                    padded.flatten(1)[:rows, :columns] = tensor.flatten(1)
                    tensor = padded
                tensors[layer + suffix] = tensor.reshape(metas[suffix].shape)
        return InMemoryWeights(tensors)

    def misshapen(self, shapes: Mapping[str, torch.Size]) -> list[str]:
        """Return a line for each layer whose adapter does not fit the shape of its weight, as `shapes` gives it."""
        return [
            f"the adapter of {layer} does not fit its weight, which is {list(shapes[layer])}"
            for layer, parts in self.layers.items()
            if layer in shapes and _update_shape(parts) != (shapes[layer][0], math.prod(shapes[layer][1:]))
        ]

    def _restricted_to(self, shapes: Mapping[str, torch.Size], manifest: Manifest, reason: str) -> ImportedAdapter:
        """Return the adapters of the layers in `shapes`. Any other is an error, unless `init.allow_unused` has it."""
        allowed = manifest.init.allow_unused if manifest.init else []
        problems = self.misshapen(shapes) + [
            f"{layer} {reason} (see init.allow_unused)"
            for layer, parts in self.layers.items()
            if layer not in shapes and not all(matches(layer + suffix, allowed) for suffix in parts)
        ]
        layers = {layer: self.layers[layer] for layer in shapes if layer in self.layers}
        if not layers and problems:
            first = next(iter(self.layers))
            raise UserError(f"no layer of the file fits. For example, {first} {reason}. Is it for another model?")
        if problems or not layers:
            raise UserError(f"the file's adapters do not fit:\n{listing(problems or [f'each layer {reason}'], 10)}")
        return ImportedAdapter(self.method, layers, self.others)

    def _require_method(self, lora: Lora) -> None:
        if lora.method != self.method:
            raise UserError(
                f'the file\'s method is "{self.method}", but lora.method is "{lora.method}". {_FROM_THE_FILE}'
            )

    def _require_fit(self, lora: Lora, model: ModelSpec, shapes: Mapping[str, torch.Size]) -> None:
        self._require_method(lora)
        if (factor := self._factor(shapes, lora.factor)) != lora.factor:
            raise UserError(f"the file's LoKr has the factor {factor or -1}, unlike lora.factor. {_FROM_THE_FILE}")
        if (rank := self._rank()) > lora.rank:
            raise UserError(f"the file's adapters have the rank {rank}, but lora.rank is {lora.rank}. {_FROM_THE_FILE}")
        if lora.share_fused and (layer := self._first_unshared(model)):
            raise UserError(f"{layer} has an A of its own in the file, but lora.share_fused is true. {_FROM_THE_FILE}")

    def _rank(self) -> int:
        """Return the smallest `lora.rank` that can hold every layer's adapter."""

        def rank(parts: dict[str, Tensor]) -> int:
            if LOKR_W2 in parts:
                # peft keeps w2 whole from this rank on.
                return math.ceil(max(parts[LOKR_W2].shape[:2]) / 2)
            return len(parts[LORA_A] if LORA_A in parts else parts[LOKR_W2_B])

        return max(map(rank, self.layers.values()))

    def _first_unshared(self, model: ModelSpec) -> str | None:
        """Return a layer whose A differs from that of a layer which the model fuses it with, if there is one."""
        downs: dict[str, Tensor] = {}
        for layer, parts in self.layers.items():
            down = parts.get(LORA_A)
            if down is not None and not torch.equal(downs.setdefault(model.adapter_of(layer) or layer, down), down):
                return layer
        return None

    def _factor(self, shapes: Mapping[str, torch.Size], preferred: int | None) -> int | None:
        """Return a `lora.factor` with which peft splits each layer as the file does: `preferred`, if that is one."""
        if self.method != "lokr":
            return preferred
        from peft.tuners.lokr.layer import factorization

        splits = {
            pair
            for name, parts in self.layers.items()
            for pair in zip(shapes[name], parts[LOKR_W1].shape, strict=False)
        }
        for factor in (preferred, None, max(first for _, first in splits)):
            if all(factorization(size, factor or -1)[0] == first for size, first in splits):
                return factor
        raise UserError("the file's LoKr has different factors in different layers, and lora.factor is one number.")


def _update_shape(parts: Mapping[str, Tensor]) -> tuple[int, int] | None:
    """Return the rows and columns of the matrix that an adapter adds, or None if its tensors do not fit each other."""
    if any(tensor.ndim < 2 for suffix, tensor in parts.items() if suffix != DORA_MAGNITUDE):
        return None
    sizes = {
        suffix: (len(tensor), tensor[0].numel()) for suffix, tensor in parts.items() if tensor.ndim > 1 and len(tensor)
    }
    up, down = (sizes.get(suffix) for suffix in ((LORA_B, LORA_A) if LORA_A in parts else (LOKR_W2_A, LOKR_W2_B)))
    product = (up[0], down[1]) if up and down and up[1] == down[0] else sizes.get(LOKR_W2)
    if product is None or (DORA_MAGNITUDE in parts and parts[DORA_MAGNITUDE].numel() != product[0]):
        return None
    rows, columns = sizes.get(LOKR_W1, (1, 1))
    return rows * product[0], columns * product[1]


def _patterns(layers: Collection[str], candidates: Iterable[str]) -> list[str]:
    """Return glob patterns that match exactly `layers` among `candidates`, with `*` for the numbers where possible."""
    others = [name for name in candidates if name not in layers]
    groups: dict[str, list[str]] = {}
    for name in map(glob.escape, layers):
        groups.setdefault(re.sub(r"(?<![^.])\d+(?=\.)", "*", name), []).append(name)
    return [
        pattern
        for general, names in groups.items()
        for pattern in (names if len(names) == 1 or any(matches(name, [general]) for name in others) else [general])
    ]
