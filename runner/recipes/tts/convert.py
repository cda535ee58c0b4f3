"""Darya's checkpoints, in and out. Only the tensors' names differ from ours."""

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
_MODULATED = ("shift", "scale", "gate")
_OURS = {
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
    **{f"{part}_{way}": f"{way}.{number}" for number, part in enumerate(_MODULATED) for way in ("down", "up")},
    "wq": "query",
    "wk": "key",
    "wv": "value",
    "wo": "out",
    "wk_text": "text_key",
    "wv_text": "text_value",
    "q_norm": "query_norm",
    "k_norm": "key_norm",
}
"""Parts of a tensor's name in Darya, with ours."""
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


def _renamed(name: str, parts: dict[str, str]) -> str:
    dotted = f".{name}"
    for old, new in parts.items() if not name.startswith("text_encoder.") else ():
        dotted = dotted.replace(f".{old}.", f".{new}.")
    return dotted[1:]


def read_checkpoint(file: WeightSource) -> WeightSource:
    """Any of model_state.pt, model.safetensors and extra_state.pt, which has the EMA. Others come back as they are."""
    # Darya never calls its reference projector.
    weights = state_dict_in(file, "ema", ["reference_proj.*"])
    if "in_proj.weight" not in weights.meta_tensors:
        return file
    return RenamedWeights(weights, {_renamed(name, _OURS): name for name in weights.meta_tensors})


def write_checkpoint(weights: WeightSource, model: TTSModel, out: Location) -> None:
    """A checkpoint folder that Darya's inference reads, and its training with --drop_optimizer_state."""
    if not isinstance(model.text, ModernBertText):
        raise UserError(f'Darya has no "{model.text.type}" text encoder, only "modernbert". Use --format safetensors.')
    if model.speaker and model.speaker.film_width != _FILM_WIDTH:
        raise UserError(f"Darya's model.speaker.film_width is always {_FILM_WIDTH}. Use --format safetensors.")
    tensors = {_renamed(name, _THEIRS): tensor for name, tensor in read_tensors(weights, weights.meta_tensors).items()}
    width, dtype = model.text.width, tensors["text_norm.weight"].dtype
    for layer, inputs in ((0, tensors["in_proj.weight"].shape[1]), (2, width)):
        tensors[f"reference_proj.proj.{layer}.weight"] = torch.zeros(width, inputs, dtype=dtype)
    write_pickled(tensors, out / WEIGHTS_FILE)
    write_pickled({"step": 0, "ema": tensors}, out / EMA_FILE)
    if model.codec.standardize or (model.speaker and model.speaker.encoder.standardize):
        print(
            "Note: these weights expect standardized inputs, and Darya standardizes none. "
            "The header of --format safetensors holds the means and standard deviations.",
            file=sys.stderr,
        )
