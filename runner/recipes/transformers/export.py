"""Writes folders that transformers and peft load as they are, with the tokenizer."""

from __future__ import annotations

import copy
import sys
import tempfile
from pathlib import Path
from typing import Any

from runner.hub.folders import require_folder, write_folder
from runner.plugin import Assets, Location, Manifest, RenamedWeights, UserError, WeightSource
from runner.recipes.transformers.config import TransformersModel
from runner.recipes.transformers.model import conv1d_layers
from runner.recipes.transformers.speech import WhisperProcessing
from runner.recipes.transformers.tokenizer import CHAT, RunTokenizer
from runner.recipes.transformers.weights import tied_names, to_published

_PEFT_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM"}


def write_model_folder(weights: WeightSource, spec: TransformersModel, assets: Assets, out: Location) -> None:
    """Write the whole model, as `save_pretrained` does."""
    require_folder(out)
    if (out / "adapter_config.json").exists():
        raise UserError(
            f"{out} holds a peft adapter, which transformers would apply to this model. Use another folder."
        )
    run = RunTokenizer(spec, assets)
    architecture, names = run.architecture, {name: name for name in weights.meta_tensors}
    dtype = next(meta.dtype for meta in weights.meta_tensors.values() if meta.is_floating_point())
    config = {key: value for key, value in architecture.published.items() if key != "torch_dtype"}
    config |= spec.config | {"dtype": str(dtype).removeprefix("torch.")}
    if (own := architecture.meta_network.config).model_type != config["model_type"]:
        # Only the language model of a multimodal checkpoint was trained.
        config = own.to_diff_dict() | {"dtype": config["dtype"]}
    config["architectures"] = [type(architecture.meta_network).__name__]
    for first, *others in tied_names(architecture.meta_network):
        # A merged adapter has made one of the tied layers differ from the rest.
        if any(name in names for name in others):
            names = dict.fromkeys(others, first) | names
            # For T5 this key means something else, and `from_pretrained` unties tensors that differ.
            config |= {} if hasattr(own, "scale_decoder_outputs") else {"tie_word_embeddings": False}
    _write_tokenizer(run, assets, out)
    write_folder(out, config, to_published(RenamedWeights(weights, names), architecture), {}, stem="model")


def complete_peft_folder(spec: TransformersModel, manifest: Manifest, assets: Assets, out: Location) -> dict[str, Any]:
    """Write the tokenizer, and return the entries of adapter_config.json that name the base model."""
    run = RunTokenizer(spec, assets)
    network = run.architecture.meta_network
    has_conv1d = bool(conv1d_layers(network))
    if has_conv1d and manifest.lora and manifest.lora.method == "lokr":
        raise UserError(f"peft has no LoKr for the Conv1D layers of {spec.pretrained}. Use --format transformers.")
    if spec.config:
        print("Note: a peft folder cannot hold model.config. Pass its values to from_pretrained.", file=sys.stderr)
    _write_tokenizer(run, assets, out)
    entries: dict[str, Any] = {"base_model_name_or_path": spec.pretrained, "revision": run.folder.revision}
    if task := _PEFT_TASKS.get(run.architecture.task):
        return entries | {"task_type": task} | ({"fan_in_fan_out": True} if has_conv1d else {})
    return entries | {"auto_mapping": {"base_model_class": type(network).__name__, "parent_library": "transformers"}}


def _write_tokenizer(run: RunTokenizer, assets: Assets, out: Location) -> None:
    """Write the tokenizer, the generation settings, and Whisper's feature extractor."""
    generation = copy.deepcopy(run.generation_config)
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        if run.architecture.task == "speech":
            whisper = WhisperProcessing(run)
            whisper.extractor.save_pretrained(folder)
            whisper.tokenizer.save_pretrained(folder)
            if spellings := whisper.tokenizer.english_spelling_normalizer:
                (out / "normalizer.json").write_json(spellings, durable=True)
            # Otherwise `generate` would detect the language, or use the published forced tokens.
            for key, value in (whisper.task | {"forced_decoder_ids": None}).items():
                setattr(generation, key, value)
        else:
            run.tokenizer.save_pretrained(folder)
            if assets.get(CHAT):
                generation.eos_token_id = run.stop_ids(chat=True)
        # `save_pretrained` refuses the inconsistent sampling settings that many published models have.
        generation._from_model_config = False
        generation.to_json_file(Path(folder, "generation_config.json"), use_diff=True)
        for file in sorted(Path(folder).rglob("*")):
            if file.is_file():
                (out / str(file.relative_to(folder))).write(file.read_bytes(), durable=True)
