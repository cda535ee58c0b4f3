"""Initializes the text encoder from a pretrained ModernBERT: reads its config, and its weights under our names."""

from __future__ import annotations

from functools import cache
from typing import Any

from runner.hub.files import open_weights
from runner.plugin import (
    ChainedWeights,
    InMemoryWeights,
    Location,
    PinnedRevisions,
    PretrainedFolder,
    RenamedWeights,
    UserError,
    WeightSource,
    listing,
    normal,
    read_tensors,
)
from runner.recipes.tts.encoders.config import ModernBertText, TextEncoderSpec

_PREFIX, _EMBEDDINGS = "text_encoder.bert.", "embeddings.tok_embeddings.weight"
_NEW_EMBEDDING_STD = 0.02


@cache
def _config(source: str, revision: str | None) -> dict[str, Any]:
    return PretrainedFolder(source, revision).json()


def pretrained_config(source: str, spec: TextEncoderSpec) -> dict[str, Any]:
    """Return the arguments of the pretrained ModernBertConfig. Raise if the sizes in `[model.text]` differ from it."""
    config = dict(_config(source, spec.revision))
    if (model_type := config.get("model_type")) != "modernbert":
        raise UserError(f'model.text.pretrained: {source} is a "{model_type}" model, not a ModernBERT.')
    keys = {"width": "hidden_size", "heads": "num_attention_heads", "mlp_width": "intermediate_size"}
    if spec.tokenizer == source:
        keys |= {"vocabulary": "vocab_size", "pad_id": "pad_token_id"}
    mismatches = [
        f"{ours} is {getattr(spec, ours)}. Set it to {config[theirs]}."
        for ours, theirs in keys.items()
        if getattr(spec, ours) != config[theirs]
    ]
    if spec.layers > config["num_hidden_layers"]:
        mismatches.append(f"layers is {spec.layers}. Set it to at most {config['num_hidden_layers']}.")
    if mismatches:
        raise UserError(f"[model.text] does not match {source}:\n{listing(mismatches)}")
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][: spec.layers]
    # The encoder trains in float32, whatever it was saved in.
    return {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype", "model_type")}


def pretrained_text(spec: ModernBertText, revisions: PinnedRevisions) -> WeightSource:
    """Return the pretrained weights of the text encoder's layers, under the generator's parameter names.

    With a different tokenizer, each token embedding is initialized to the mean pretrained embedding plus small noise.
    """
    assert spec.pretrained
    folder = revisions.folder(spec.pretrained, spec.revision, "")
    is_pickled = not folder.has("model.safetensors") and folder.has("pytorch_model.bin")
    file = open_weights(Location.of(folder.file("pytorch_model.bin" if is_pickled else "model.safetensors")))
    kept_prefixes = ("embeddings.", "final_norm.", *(f"layers.{i}." for i in range(spec.layers)))
    names = {key.removeprefix("model."): key for key in file.meta_tensors}
    weights = RenamedWeights(
        file, {_PREFIX + name: key for name, key in names.items() if name.startswith(kept_prefixes)}
    )
    if spec.tokenizer == spec.pretrained or (key := _PREFIX + _EMBEDDINGS) not in weights.meta_tensors:
        return weights
    mean = read_tensors(weights, {key: weights.meta_tensors[key]})[key].mean(0)
    table = mean + _NEW_EMBEDDING_STD * normal((spec.vocabulary, spec.width), "token embeddings")
    table[spec.pad_id] = 0
    return ChainedWeights(InMemoryWeights({key: table}), weights)
