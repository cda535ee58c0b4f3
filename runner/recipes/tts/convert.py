"""Imports and exports checkpoints of Darya TTS. They differ from ours only in the tensors' names."""

from __future__ import annotations

import sys

import torch

from runner.hub.serialization import write_pickled
from runner.hub.weights import state_dict_in
from runner.plugin import Location, RenamedWeights, UserError, WeightSource, read_tensors
from runner.recipes.tts.config import TTSModel
from runner.recipes.tts.encoders.config import ModernBertText

WEIGHTS_FILE, EMA_FILE = "model_state.pt", "extra_state.pt"
_FILM_WIDTH = 1024
_MODULATION_OUTPUTS = ("shift", "scale", "gate")
_FROM_DARYA = {
    "cond_module": "time_mlp",
    "in_proj": "input_proj",
    "cond_proj": "context_proj",
    "span_mask_proj": "span_proj",
    "valid_audio_proj": "valid_proj",
    "out_norm": "output_norm",
    "out_proj": "output_proj",
    "speaker_film_adapter.mlp": "speaker_film",
    "speaker_reg_head": "speaker_head",
    "attention_adaln": "attention_modulation",
    "mlp_adaln": "mlp_modulation",
    **{
        f"{part}_{direction}": f"{direction}.{number}"
        for number, part in enumerate(_MODULATION_OUTPUTS)
        for direction in ("down", "up")
    },
    "wq": "query",
    "wk": "key",
    "wv": "value",
    "wo": "out",
    "wk_text": "text_key",
    "wv_text": "text_value",
    "q_norm": "query_norm",
    "k_norm": "key_norm",
}
"""Maps each part of a tensor's name in Darya to ours."""
_TO_DARYA = {ours: theirs for theirs, ours in _FROM_DARYA.items()}


def _rename(name: str, parts: dict[str, str]) -> str:
    if name.startswith("text_encoder."):
        return name
    dotted = f".{name}"
    for old, new in parts.items():
        dotted = dotted.replace(f".{old}.", f".{new}.")
    return dotted[1:]


def read_checkpoint(file: WeightSource) -> WeightSource:
    """Return a Darya checkpoint under our tensor names. A file in any other layout is returned unchanged.

    The file may be model_state.pt, model.safetensors, or extra_state.pt, which holds the EMA.
    """
    # Darya's checkpoints hold a reference projector that its model never calls.
    weights = state_dict_in(file, "ema", ["reference_proj.*"])
    if "in_proj.weight" not in weights.meta_tensors:
        return file
    return RenamedWeights(weights, {_rename(name, _FROM_DARYA): name for name in weights.meta_tensors})


def write_checkpoint(weights: WeightSource, model: TTSModel, out: Location) -> None:
    """Write a checkpoint folder for Darya's inference, or for its training with --drop_optimizer_state."""
    if not isinstance(model.text, ModernBertText):
        raise UserError(f'Darya has no "{model.text.type}" text encoder, only "modernbert". Use --format safetensors.')
    if model.speaker and model.speaker.film_width != _FILM_WIDTH:
        raise UserError(f"Darya's model.speaker.film_width is always {_FILM_WIDTH}. Use --format safetensors.")
    tensors = {_rename(name, _TO_DARYA): tensor for name, tensor in read_tensors(weights, weights.meta_tensors).items()}
    width, dtype = model.text.width, tensors["text_norm.weight"].dtype
    for layer, in_features in ((0, tensors["in_proj.weight"].shape[1]), (2, width)):
        tensors[f"reference_proj.proj.{layer}.weight"] = torch.zeros(width, in_features, dtype=dtype)
    write_pickled(tensors, out / WEIGHTS_FILE)
    write_pickled({"step": 0, "ema": tensors}, out / EMA_FILE)
    if model.codec.standardize or (model.speaker and model.speaker.encoder.standardize):
        print(
            "Note: these weights expect standardized inputs, and Darya standardizes none. "
            "The header of --format safetensors holds the means and standard deviations.",
            file=sys.stderr,
        )
