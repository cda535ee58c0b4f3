"""Reads the LoRA, DoRA and LoKr files of kohya's trainers, musubi-tuner, diffusion-pipe, peft and diffusers.

They differ in a layer's prefix, in whose layer names they use, in the names of its factors, and in where the scale is.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.errors import UserError, listing
from runner.hub.adapter_names import Naming, flattened
from runner.hub.files import metadata_table
from runner.hub.lora import DORA_MAGNITUDE, LOKR_W1, LOKR_W2, LOKR_W2_A, LOKR_W2_B, LORA_A, LORA_B
from runner.hub.weights import ChainedWeights, InMemoryWeights, RenamedWeights, WeightSource, read_tensors

PEFT_PREFIX, PEFT_STEM, PEFT_CONFIG = "base_model.model.", "adapter_model", "adapter_config.json"
CONFIG_KEY = "lora_adapter_metadata"
"""The entry of a safetensors header in which diffusers stores peft's config."""

_ALPHA, _LOKR_W1_A, _LOKR_W1_B = ".alpha", ".lokr_w1_a", ".lokr_w1_b"
_SPELLINGS = {
    LORA_A: r"\.lora_A(\.\w+)?(\.weight)?|(\.lora_|[._]lora\.|\.lora_linear_layer\.)down\.weight",
    LORA_B: r"\.lora_B(?!.*\.bias$)(\.\w+)?(\.weight)?|(\.lora_|[._]lora\.|\.lora_linear_layer\.)up\.weight",
    DORA_MAGNITUDE: r"\.lora_magnitude_vector(\.\w+)?(\.weight)?|\.dora_scale",
    **{name: rf"\{name}(\.\w+)?" for name in (LOKR_W1, _LOKR_W1_A, _LOKR_W1_B, LOKR_W2, LOKR_W2_A, LOKR_W2_B)},
    _ALPHA: r"\.alpha",
}
"""How files spell the suffix of each tensor. peft may add the adapter's name, such as "default"."""
_SUFFIXES = {suffix: re.compile(f"(?:{spelling})$") for suffix, spelling in _SPELLINGS.items()}
_UNSUPPORTED = {
    "LoHa": re.compile(r"\.hada_w1_a"),
    "OFT": re.compile(r"\.b?oft_(blocks|R)"),
    "Tucker-decomposed convolution": re.compile(r"\.lora_mid\.|\.lokr_t2"),
}
_PREFIXES = (
    *(PEFT_PREFIX, "model.diffusion_model.", "diffusion_model.", "module.", "_orig_mod."),
    *("lora_unet__", "lora_unet_", "lora_transformer_", "lycoris_"),
)
_CHANGES_BASE_WEIGHTS = ("pissa", "olora", "corda", "loftq")

Adapter = dict[str, Tensor]
"""One layer's tensors, by suffix."""


class _MisfitError(Exception):
    """One layer's adapter cannot be loaded. The message follows the layer's name."""


def holds_adapter(weights: WeightSource) -> bool:
    """Return whether a file holds an adapter. Raise `UserError` if it is of a kind that cannot be trained here."""
    for kind, pattern in _UNSUPPORTED.items():
        if name := next(filter(pattern.search, weights.meta_tensors), None):
            raise UserError(
                f"the file holds a {kind} adapter ({name}), but only LoRA, DoRA and LoKr can be read. "
                "Merge it into the base model with the tool that trained it, and start from that model."
            )
    return any((found := _split_suffix(name)) and found[1] != _ALPHA for name in weights.meta_tensors)


def read_adapter_for(
    weights: WeightSource, build: Callable[[], nn.Module], namings: Sequence[Naming] = (), prefixes: Sequence[str] = ()
) -> WeightSource | None:
    """Return `read_adapter`'s result for the network that `build` constructs, or None if the file holds no adapter."""
    if not holds_adapter(weights):
        return None
    with torch.device("meta"):
        network = build()
    return read_adapter(weights, network, namings, prefixes)


def read_adapter(
    weights: WeightSource,
    network: nn.Module,
    namings: Sequence[Naming] = (),
    prefixes: Sequence[str] = (),
    into: Sequence[str] = ("",),
) -> WeightSource:
    """Return a file's adapters under the layer names of `network`, with their scale multiplied into B or LoKr's w1.

    `network` has no adapters, and may be on the meta device. The file may use its names or those of `namings`, after
    any of the usual prefixes or of `prefixes`. Each tensor that is recognized is listed once for each prefix in `into`.
    The others keep their names, so that the caller reports them.
    """
    names, config = _FileNames(network, namings, prefixes), _peft_config(weights, prefixes)
    keys: dict[str, dict[str, str]] = {}
    others: dict[str, str] = {}
    for key in weights.meta_tensors:
        if (found := _split_suffix(key)) and names.layer(found[0]):
            if (first := keys.setdefault(found[0], {}).setdefault(found[1], key)) != key:
                raise UserError(f"the file holds several adapters, such as {first} and {key}. Save only one of them.")
        elif name := names.tensor(key):
            others |= {prefix + name: key for prefix in into}
        else:
            others[key] = key
    stored = read_tensors(weights, {key: weights.meta_tensors[key] for of in keys.values() for key in of.values()})
    adapters: dict[str, Adapter] = {}
    problems = []
    for name, suffixes in keys.items():
        bare, layers, swapped = names.layer(name) or ("", (), False)
        try:
            adapter = _scaled({suffix: stored[key] for suffix, key in suffixes.items()}, config, bare)
            parts = _split(adapter, [names.shapes[layer] for layer in layers], swapped=swapped)
            for layer, part in zip(layers, parts, strict=True):
                if part and adapters.setdefault(layer, part) is not part:
                    raise _MisfitError(f"is a second adapter for {layer}")
        except _MisfitError as error:
            problems.append(f"{name} {error}")
    if problems:
        raise UserError(f"the file's adapters cannot be loaded:\n{listing(problems, 10)}")
    tensors = {
        prefix + layer + suffix: tensor
        for prefix in into
        for layer, adapter in adapters.items()
        for suffix, tensor in adapter.items()
    }
    return ChainedWeights(InMemoryWeights(tensors), RenamedWeights(weights, others))


def layer_shapes(network: nn.Module) -> dict[str, torch.Size]:
    """Return the weight's shape for each linear layer and convolution."""
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    return {name: module.weight.shape for name, module in network.named_modules() if isinstance(module, kinds)}


class _FileNames:
    """Finds the layers and tensors of a network that a file's names refer to."""

    def __init__(self, network: nn.Module, namings: Sequence[Naming], prefixes: Sequence[str]) -> None:
        self.shapes, self._tensors = layer_shapes(network), set(network.state_dict())
        self._prefixes = (*prefixes, *_PREFIXES)
        exact: dict[str, tuple[tuple[str, ...], bool]] = {}
        for naming in (*namings, Naming()):
            exact |= {name: (parts, parts[0] in naming.swapped) for name, parts in naming.layers(self.shapes).items()}
        # diffusers' attention processors once held the adapters, and had no index in the output projection's name.
        exact = {name.removesuffix(".0"): found for name, found in exact.items() if name.endswith("to_out.0")} | exact
        self._layers = {flattened(name): found for name, found in exact.items()} | exact

    def layer(self, name: str) -> tuple[str, tuple[str, ...], bool] | None:
        """Return `name` without its prefixes, our layers that it stands for, and whether its halves are swapped."""
        bare = self._first(name.replace(".processor.", "."), self._layers)
        return None if bare is None else (bare, *self._layers[bare])

    def tensor(self, name: str) -> str | None:
        """Return our name for a parameter or buffer that the file holds beside its adapters."""
        return self._first(name, self._tensors)

    def _first(self, name: str, known: Iterable[str]) -> str | None:
        return next((bare for bare in self._without_prefixes(name) if bare in known), None)

    def _without_prefixes(self, name: str) -> Iterator[str]:
        """Yield `name` with ever more of its prefixes removed. A pickled file's nested keys end in a slash."""
        yield (name := name.rpartition("/")[2])
        while prefix := next(filter(name.startswith, self._prefixes), None):
            yield (name := name.removeprefix(prefix))


def _split_suffix(name: str) -> tuple[str, str] | None:
    """Return the layer's name in the file and our suffix, if this is an adapter's tensor."""
    for suffix, pattern in _SUFFIXES.items():
        if match := pattern.search(name):
            return name[: match.start()], suffix
    return None


def _peft_config(weights: WeightSource, prefixes: Sequence[str]) -> dict[str, Any]:
    """Return peft's config from the file's header or from beside the file, or `{}` if it has none."""
    header = metadata_table(getattr(weights, "metadata", {}), CONFIG_KEY)
    # A pipeline prefixes each key with the component's name.
    config = header | {key.removeprefix(prefix): value for prefix in prefixes for key, value in header.items()}
    file = getattr(weights, "file", None)
    if not header and file is not None and file.name.partition(".")[0] == PEFT_STEM:
        try:
            config = (file.parent / PEFT_CONFIG).read_json()
        except (OSError, ValueError) as error:
            raise UserError(f"the {PEFT_CONFIG} beside {file} cannot be read: {error}") from error
        if config is None and any(name.startswith(PEFT_PREFIX) for name in weights.meta_tensors):
            raise UserError(
                f"peft stores this adapter's alpha in {PEFT_CONFIG}, which is not beside {file}. "
                "Copy it there, or give the file another name if its alpha equals its rank."
            )
        if not isinstance(config := config or {}, dict):
            raise UserError(f"the {PEFT_CONFIG} beside {file} is not a JSON object.")
    if str(method := config.get("init_lora_weights")).startswith(_CHANGES_BASE_WEIGHTS):
        raise UserError(
            f'the adapter was initialized with "{method}", so it belongs to changed base weights. Convert it to a '
            "plain LoRA with the path_initial_model_for_weight_conversion of peft's save_pretrained."
        )
    return config


def _scaled(adapter: Adapter, config: Mapping[str, Any], layer: str) -> Adapter:
    """Return a layer's adapter with its scale multiplied in, and with LoKr's w1 as one matrix."""
    alpha = adapter.pop(_ALPHA, None)
    if alpha is not None and alpha.numel() != 1:
        raise _MisfitError("has an alpha that is not a scalar")
    if any(tensor.ndim < 2 or not tensor.numel() for suffix, tensor in adapter.items() if suffix != DORA_MAGNITUDE):
        raise _MisfitError("has a factor that is not a matrix")
    ranks = [len(adapter[suffix]) for suffix in (LORA_A, LOKR_W2_B, _LOKR_W1_B) if suffix in adapter]
    for left, right in ((LORA_B, LORA_A), (_LOKR_W1_A, _LOKR_W1_B), (LOKR_W2_A, LOKR_W2_B)):
        if (left in adapter) != (right in adapter):
            raise _MisfitError("has only one of its two factors")
        if left in adapter and adapter[left][0].numel() != len(adapter[right]):
            raise _MisfitError(
                f"has factors of the shapes {list(adapter[left].shape)} and {list(adapter[right].shape)}"
            )
    if _LOKR_W1_A in adapter:
        adapter[LOKR_W1] = adapter.pop(_LOKR_W1_A).flatten(1) @ adapter.pop(_LOKR_W1_B).flatten(1)
    if LOKR_W1 in adapter and DORA_MAGNITUDE in adapter:
        raise _MisfitError("combines LoKr with DoRA, which peft does not support")
    if adapter.keys() - {DORA_MAGNITUDE} not in ({LORA_A, LORA_B}, {LOKR_W1, LOKR_W2}, {LOKR_W1, LOKR_W2_A, LOKR_W2_B}):
        raise _MisfitError("lacks some tensors of a LoRA or LoKr adapter")
    # LyCORIS ignores alpha if both Kronecker factors are stored whole.
    scale = _config_scale(config, layer, ranks) if alpha is None else float(alpha) / ranks[0] if ranks else 1.0
    if not math.isfinite(scale):
        raise _MisfitError("has an alpha that is not finite")
    scaled = LORA_B if LORA_B in adapter else LOKR_W1
    return adapter | {scaled: adapter[scaled] * scale}


def _config_scale(config: Mapping[str, Any], layer: str, ranks: Sequence[int]) -> float:
    """Return the scale that peft's config gives a layer, or 1 if it has no alpha."""

    def for_layer(patterns: str, default: Any) -> Any:
        found = (config.get(patterns) or {}).items()
        return next((value for pattern, value in found if re.fullmatch(rf"(.*\.)?({pattern})", layer)), default)

    try:
        if (alpha := for_layer("alpha_pattern", config.get("lora_alpha", config.get("alpha")))) is None:
            return 1.0
        rank = ranks[0] if ranks else for_layer("rank_pattern", config.get("r"))
        return float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (AttributeError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise _MisfitError(f"has no valid alpha and rank in peft's config ({error})") from error


def _split(adapter: Adapter, shapes: Sequence[torch.Size], *, swapped: bool) -> list[Adapter]:
    """Return the adapter of each part of a file's layer, given their weights' shapes. It is empty if there is none."""
    rows = [shape[0] for shape in shapes]
    expected = [sum(rows), shapes[0][1:].numel()]
    if (found := _update_shape(adapter)) != expected:
        raise _MisfitError(
            f"changes a weight of the shape {found}, but the model's is {expected}. Is it for another size?"
        )
    if LOKR_W1 in adapter:
        if len(shapes) > 1 or (swapped and len(adapter[LOKR_W1]) % 2):
            raise _MisfitError("is a LoKr adapter of a layer that is split here, and its factors cannot be split")
        whole = {LOKR_W2: w2.reshape(len(w2), -1, *shapes[0][2:])} if (w2 := adapter.get(LOKR_W2)) is not None else {}
        factors = {suffix: tensor.flatten(1) for suffix, tensor in adapter.items()} | whole
        return [factors | {LOKR_W1: swap_halves(factors[LOKR_W1])} if swapped else factors]
    magnitude = adapter.get(DORA_MAGNITUDE)
    # LyCORIS can also normalize each input channel, and then stores [1, in]. peft's convolutions have [1, out, 1, 1].
    if magnitude is not None and (
        magnitude.numel() != sum(rows) or (magnitude.ndim == 2 and len(magnitude) < sum(rows))
    ):
        raise _MisfitError("is a DoRA adapter that does not normalize each output channel, as peft's does")
    down, up = adapter[LORA_A], adapter[LORA_B].flatten(1)
    ups = (swap_halves(up) if swapped else up).split(rows)
    parts = []
    for shape, part, columns in zip(shapes, ups, _own_columns(ups), strict=True):
        kernel = (1,) * (len(shape) - 2)
        factors = {LORA_A: down.reshape(-1, *shape[1:])[columns], LORA_B: part[:, columns].unflatten(1, (-1, *kernel))}
        parts.append(factors if columns.any() else {})
    if magnitude is not None:
        magnitudes = (swap_halves(magnitude.flatten()) if swapped else magnitude.flatten()).split(rows)
        for factors, shape, values in zip(parts, shapes, magnitudes, strict=True):
            if not factors:
                factors |= {LORA_A: down[:1], LORA_B: torch.zeros(shape[0], 1)}
            factors[DORA_MAGNITUDE] = values.reshape(1, -1, *(1,) * (len(shape) - 2)) if len(shape) > 2 else values
    return parts


def _update_shape(adapter: Adapter) -> list[int]:
    """Return the rows and columns of the matrix that the adapter adds to a weight."""
    if LORA_A in adapter:
        return [len(adapter[LORA_B]), adapter[LORA_A][0].numel()]
    w1, left, right = adapter[LOKR_W1], *(adapter.get(LOKR_W2, adapter.get(half)) for half in (LOKR_W2_A, LOKR_W2_B))
    assert left is not None and right is not None
    return [len(w1) * len(left), w1[0].numel() * right[0].numel()]


def _own_columns(ups: Sequence[Tensor]) -> Tensor:
    """Return a mask of the ranks that each part of a fused B needs.

    Separate adapters are fused with a block-diagonal B. Its parts then get their own ranks back.
    """
    used = torch.stack([up.ne(0).any(0) for up in ups])
    is_block_diagonal = used.any(1).sum() > 1 and used.sum(0).max() == 1
    return used if is_block_diagonal else torch.ones_like(used)


def swap_halves(tensor: Tensor) -> Tensor:
    """Exchange the first and second half of the rows."""
    return tensor.roll(len(tensor) // 2, 0)
