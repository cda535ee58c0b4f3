"""Compare the transformers recipe with transformers itself, on every architecture at a tiny size.

    python -m benchmarks.architectures [MODEL_TYPE...]

Each model gets random weights and is saved with `save_pretrained`. The recipe's loss on a batch of mixed lengths must
equal the sum of transformers' losses on each sample alone, and its export must hold the tensors that were saved.
Exits with 1 if the recipe gives a wrong result or crashes. A refusal with a message is neither.
"""

from __future__ import annotations

import contextlib
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

from runner.plugin import MAIN, Draws, MicroBatch, PinnedRevisions, UserError, read_tensors
from runner.recipes.transformers import attention
from runner.recipes.transformers.config import CrossEntropy, TransformersModel
from runner.recipes.transformers.objective import TokenPrediction
from runner.recipes.transformers.samples import TokenSample
from runner.recipes.transformers.weights import to_published

_SIZES = {
    96: "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size",
    64: "max_position_embeddings n_positions",
    32: "hidden_size d_model n_embd word_embed_proj_dim intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "out_hidden_size",
    16: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input",
    4: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers num_experts "
    "num_local_experts n_routed_experts sliding_window depth",
    2: "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads num_experts_per_tok eos_token_id decoder_start_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id",
}
_MAX_PARAMETERS = 5_000_000
_LENGTHS = (13, 4, 9)


def tiny_config(model_type: str, **settings: Any) -> Any:
    """Return the architecture's default config with every size that it has made tiny."""
    return transformers.AutoConfig.for_model(
        model_type, **_shrunk(transformers.AutoConfig.for_model(model_type)) | settings
    )


def _shrunk(config: Any) -> dict[str, Any]:
    stored = config.to_dict()
    sizes: dict[str, Any] = {key: size for size, keys in _SIZES.items() for key in keys.split() if key in stored}
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            sizes[name] = _shrunk(part) | {"model_type": part.model_type}
    return sizes


def compare(model_type: str, folder: Path) -> str:
    """Return "packed" or "padded" if the recipe agrees with transformers, and otherwise what happened."""
    torch.manual_seed(0)
    try:
        reference, samples, expected = _reference(model_type, folder)
    except Exception as error:  # transformers raises all kinds of errors for sizes that do not fit each other.
        return f"untested: transformers cannot run it at these sizes ({type(error).__name__})"
    spec = TransformersModel(type="transformers", pretrained=str(folder))
    try:
        architecture, weights, network = spec.architecture(), spec.pretrained_weights(PinnedRevisions({})), spec.build()
        tensors = read_tensors(weights, weights.meta_tensors)
        tensors = {name: reference.state_dict()[name] for name in spec.added_to_pretrained()} | tensors
        missing, unexpected = network.load_state_dict(tensors, strict=False)
        if unexpected or (dict(network.named_parameters()) | dict(network.named_buffers())).keys() & missing:
            return f"wrong: the names differ, such as {[*unexpected, *missing][0]}"
        objective = TokenPrediction(CrossEntropy(type="cross_entropy", chunk_tokens=8), architecture, len(samples))
        micro_batch = MicroBatch(0, 1, 0, range(len(samples)))
        inputs = objective.prepare(samples, micro_batch, Draws(0, micro_batch)).inputs
        losses = []
        # A packed batch is attended in one way on a CPU, and in another on a GPU.
        for separately in (True, False) if architecture.packs else (True,):
            with mock.patch.object(attention, "attends_separately", return_value=separately):
                losses.append(objective.loss("main", {MAIN: network.eval()}, inputs, {})["cross_entropy"].sum)
                losses[-1].backward()
        exported = read_tensors(published := to_published(weights, architecture), published.meta_tensors)
    except UserError as error:
        return f"refused: {str(error).replace(str(folder), 'it')}"
    except Exception as error:
        return f"crashed: {type(error).__name__}: {str(error)[:200]}"
    if wrong := [loss for loss in losses if not torch.isclose(loss, expected, rtol=1e-5)]:
        return f"wrong: the loss is {wrong[0]:.6f}, not {expected:.6f}"
    saved = load_file(folder / "model.safetensors")
    tied = reference.all_tied_weights_keys
    if differing := [
        n for n in saved if n not in tied and not (n in exported and torch.equal(exported[n], saved[n].float()))
    ]:
        return f"wrong: the export differs in {differing[0]}"
    return "packed" if architecture.packs else "padded"


@torch.no_grad()
def _reference(model_type: str, folder: Path) -> tuple[Any, list[TokenSample], torch.Tensor]:
    """Save a random model, and return it with some samples and its summed loss on them."""
    config = tiny_config(model_type)
    is_pair = getattr(config, "is_encoder_decoder", False)
    kind = transformers.AutoModelForSeq2SeqLM if is_pair else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        if kind.from_config(config).num_parameters() > _MAX_PARAMETERS:
            raise MemoryError
    network = kind.from_config(config, dtype=torch.float32)
    # At the usual scale, attention hardly affects the loss.
    for parameter in network.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.2)
    network.save_pretrained(folder)
    # This gives the defaults that users get, such as the attention implementation. Some models' loading also zeroes
    # the padding token's embedding, which published weights have at zero anyway.
    state, network = network.state_dict(), kind.from_pretrained(folder, dtype=torch.float32)
    network.load_state_dict(state)
    samples, total = [], torch.zeros(())
    for length in _LENGTHS:
        ids, source = torch.randint(3, 96, (length,)), torch.randint(3, 96, (17 - length,)) if is_pair else None
        samples.append(TokenSample(ids, torch.arange(length) > 1, source))
        inputs = (
            {"input_ids": ids[None]} if source is None else {"input_ids": source[None], "decoder_input_ids": ids[None]}
        )
        total += F.cross_entropy(network(**inputs, use_cache=False).logits[0, 1:-1].float(), ids[2:], reduction="sum")
    return network, samples, total


def main() -> int:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    known = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    outcomes = Counter[str]()
    for model_type in sys.argv[1:] or sorted(known):
        with (
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(sys.stderr),
        ):
            outcome = compare(model_type, Path(folder))
        print(f"{model_type}: {outcome}", flush=True)
        outcomes[outcome.partition(":")[0]] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return bool(outcomes["wrong"] or outcomes["crashed"])


if __name__ == "__main__":
    sys.exit(main())
