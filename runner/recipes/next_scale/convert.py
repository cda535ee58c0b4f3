"""Imports and exports VAR and STAR checkpoints, and adapts weights that had fewer scales or no cross-attention."""

from __future__ import annotations

import torch
from torch import Tensor

from runner.hub.files import open_weights
from runner.hub.serialization import write_pickled
from runner.hub.weights import state_dict_in
from runner.plugin import (
    ChainedWeights,
    InMemoryWeights,
    Location,
    PinnedRevisions,
    UserError,
    WeightSource,
    normal,
    read_tensors,
)
from runner.recipes.next_scale.config import NextScaleModel
from runner.recipes.next_scale.model import init_std
from runner.recipes.next_scale.tokenizer.config import TokenizerModel, TokenizerSpec

TRANSFORMER_FILE = "STAR.pth"
_CLASSES, _CODE_USAGE = 1000, "quantize.ema_vocab_hit_SV"
_UNUSED_TENSORS = ("class_emb.weight", "*.zero_k_bias", "lvl_1L", "attn_bias_for_masking")


def tokenizer_tensors(file: WeightSource) -> WeightSource:
    """Return the tokenizer's weights in a VAR checkpoint, without its codebook usage statistics."""
    return state_dict_in(file, "", [_CODE_USAGE])


def read_tokenizer(spec: TokenizerSpec, revisions: PinnedRevisions) -> tuple[WeightSource, str]:
    """Return the pretrained tokenizer's weights, and the hash or commit that identifies them."""
    assert spec.pretrained
    path, identity = revisions.file(spec.pretrained, spec.revision, spec.file)
    return tokenizer_tensors(open_weights(Location.of(path))), identity


def transformer_tensors(file: WeightSource) -> WeightSource:
    """Return the transformer's weights in a VAR or STAR checkpoint, without the tensors that our model lacks."""
    return state_dict_in(file, "trainer/var_wo_ddp", _UNUSED_TENSORS)


def write_transformer(weights: WeightSource, model: NextScaleModel, out: Location) -> None:
    """Write a STAR checkpoint. STAR loads it strictly, so its unused class embedding and zero key biases are added."""
    tensors = read_tensors(weights, weights.meta_tensors)
    tensors["class_emb.weight"] = tensors["pos_start"].new_zeros(_CLASSES + 1, model.width)
    for key in [key for key in tensors if key.endswith(".q_bias")]:
        tensors[key.replace(".q_bias", ".zero_k_bias")] = torch.zeros_like(tensors[key])
    write_pickled({"trainer": {"var_wo_ddp": tensors}}, out / TRANSFORMER_FILE)


def write_tokenizer(weights: WeightSource, model: TokenizerModel, out: Location) -> None:
    """Write the tokenizer as a VAR checkpoint, with zeros for the codebook usage statistics."""
    tensors = read_tensors(weights, weights.meta_tensors)
    tensors[_CODE_USAGE] = torch.zeros(len(model.scales), model.tokenizer.vocabulary)
    write_pickled(tensors, out / (model.tokenizer.file or TokenizerSpec().file))


def adapt_weights(weights: WeightSource, model: NextScaleModel, seed: int) -> WeightSource:
    """Extend the level and position embeddings to the model's scales, and zero new cross-attention outputs."""
    changed: dict[str, Tensor] = {}
    required_rows = {"lvl_embed.weight": len(model.scales) * model.level_table}
    required_rows["pos_1LC"] = model.ends[-1] * (model.positions == "learned")
    for key, rows in required_rows.items():
        meta = weights.meta_tensors.get(key)
        if not rows or meta is None or meta.ndim < 2 or meta.shape[-2] == rows:
            continue
        if (old_rows := meta.shape[-2]) > rows:
            raise UserError(f"Its {key} has {old_rows} rows, but model.scales gives {rows}. The scales may only grow.")
        old = read_tensors(weights, {key: meta})[key]
        shape = (*old.shape[:-2], rows - old_rows, old.shape[-1])
        repeat_last_row = model.shared_adaln and key != "pos_1LC"
        new = old[-1].expand(shape) if repeat_last_row else init_std(model) * normal(shape, seed, "grown", key)
        changed[key] = torch.cat([old, new], -2)
    if (
        model.cross_attention
        and weights.meta_tensors
        and not any(".cross_attn." in key for key in weights.meta_tensors)
    ):
        # With zero output projections, the new cross-attention layers do not change the model's output at first.
        zeros = {"weight": torch.zeros(model.width, model.width), "bias": torch.zeros(model.width)}
        changed |= {f"blocks.{n}.cross_attn.proj.{role}": zeros[role] for n in range(model.depth) for role in zeros}
    return ChainedWeights(InMemoryWeights(changed), weights)
