"""VAR's and STAR's files, and the start from weights that had fewer scales or no cross-attention."""

from __future__ import annotations

import torch
from torch import Tensor

from runner.data.pretrained import Pins
from runner.errors import UserError
from runner.recipes.next_scale.model_specs import NextScaleModel, TokenizerModel, TokenizerSpec
from runner.recipes.next_scale.transformer import deviation
from runner.storage import Location
from runner.train.draws import normal
from runner.train.weights.file import open_weights
from runner.train.weights.serializing import write_pickled
from runner.train.weights.sources import InMemory, Layered, Source, read_whole, state_dict_in

TRANSFORMER_FILE = "STAR.pth"
_CLASSES, _CODE_USAGE = 1000, "quantize.ema_vocab_hit_SV"
_NO_WEIGHTS = ("class_emb.weight", "*.zero_k_bias", "lvl_1L", "attn_bias_for_masking")


def tokenizer_tensors(file: Source) -> Source:
    return state_dict_in(file, "", [_CODE_USAGE])


def read_tokenizer(spec: TokenizerSpec, pins: Pins) -> tuple[Source, str]:
    """Its tensors, and what identifies them."""
    assert spec.pretrained
    path, identity = pins.file(spec.pretrained, spec.revision, spec.file)
    return tokenizer_tensors(open_weights(Location.of(path))), identity


def transformer_tensors(file: Source) -> Source:
    return state_dict_in(file, "trainer/var_wo_ddp", _NO_WEIGHTS)


def write_transformer(weights: Source, model: NextScaleModel, out: Location) -> None:
    """STAR loads it strictly, so the class embedding that it never uses and its zero key biases are added."""
    tensors = read_whole(weights, weights.outlines)
    tensors["class_emb.weight"] = tensors["pos_start"].new_zeros(_CLASSES + 1, model.width)
    for key in [key for key in tensors if key.endswith(".q_bias")]:
        tensors[key.replace(".q_bias", ".zero_k_bias")] = torch.zeros_like(tensors[key])
    write_pickled({"trainer": {"var_wo_ddp": tensors}}, out / TRANSFORMER_FILE)


def write_tokenizer(weights: Source, model: TokenizerModel, out: Location) -> None:
    tensors = read_whole(weights, weights.outlines)
    tensors[_CODE_USAGE] = torch.zeros(len(model.scales), model.tokenizer.vocabulary)
    write_pickled(tensors, out / (model.tokenizer.file or TokenizerSpec().file))


def adapted(weights: Source, model: NextScaleModel, seed: int) -> Source:
    changed: dict[str, Tensor] = {}
    wanted = {"lvl_embed.weight": len(model.scales) * model.level_table}
    wanted["pos_1LC"] = model.ends[-1] * (model.positions == "learned")
    for key, rows in wanted.items():
        outline = weights.outlines.get(key)
        if not rows or outline is None or outline.ndim < 2 or outline.shape[-2] == rows:
            continue
        if (had := outline.shape[-2]) > rows:
            raise UserError(f"Its {key} has {had} rows, but model.scales gives {rows}. The scales may only grow.")
        old = read_whole(weights, {key: outline})[key]
        shape = (*old.shape[:-2], rows - had, old.shape[-1])
        repeats = model.shared_adaln and key != "pos_1LC"
        new = old[-1].expand(shape) if repeats else deviation(model) * normal(shape, seed, "grown", key)
        changed[key] = torch.cat([old, new], -2)
    if model.cross_attention and weights.outlines and not any(".cross_attn." in key for key in weights.outlines):
        # The new layers then change nothing at first.
        zeros = {"weight": torch.zeros(model.width, model.width), "bias": torch.zeros(model.width)}
        changed |= {f"blocks.{n}.cross_attn.proj.{role}": zeros[role] for n in range(model.depth) for role in zeros}
    return Layered(InMemory(changed), weights)
