"""Exports load in transformers and peft alone, and compute and generate what the run does."""

import json

import peft
import pytest
import torch
import transformers
from helpers import cli_with_workers, column, log_of, output_of, replays_exactly, tensors, train
from safetensors.torch import load_file, save_file
from transformers_runs import PAIRS, labelled, load, write_case

from runner.errors import Exit

LORA = ("lora.rank=2", "lora.alpha=6")
CASES = {
    "tied": ("llama", {"tie_word_embeddings": True}, ()),
    "adapted tied head": ("llama", {"tie_word_embeddings": True}, (*LORA, 'lora.targets=["lm_head", "*.q_proj"]')),
    "conv1d": ("gpt2", {}, LORA),
    "conv1d dora": ("gpt2", {}, (*LORA, "lora.method=dora")),
    "experts": ("mixtral", {}, ()),
    "t5": ("t5", {}, (*LORA, "optimizer.lr=1e-3")),
    "computed positions": ("marian", {}, LORA),
    "whisper": ("whisper", {}, LORA),
}
EVERYDAY = ("adapted tied head", "conv1d")


@torch.no_grad()
def mean_loss(network, rows):
    total = count = 0
    for row in rows:
        inputs = {key: torch.as_tensor(value)[None] for key, value in row.items()}
        targets = (inputs["labels"] != -100).sum()
        total, count = total + network.eval()(**inputs).loss * targets, count + targets
    return float(total / count)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in EVERYDAY else pytest.mark.full) for case in CASES]
)
def test_an_export_has_the_runs_loss_and_samples(store, tmp_path, case):
    model_type, config, settings = CASES[case]
    run = train(
        store, write_case(model_type, tmp_path, **config), *settings, "sample.max_new_tokens=5", "sample.count=1"
    )
    arguments = ("eval", run.id, "--data", tmp_path / "data", "--json", "--set", "eval.samples=1")
    scores = json.loads(output_of(*arguments))
    assert scores["perplexity"] == pytest.approx(torch.tensor(scores["loss"]).exp().item(), rel=1e-5)
    assert ("wer" in scores) == (model_type == "whisper")

    output_of("export", run.id, "--format", "transformers", "--out", tmp_path / "whole")
    networks = [load(tmp_path / "whole")]
    names = [set(load_file(tmp_path / folder / "model.safetensors")) for folder in ("model", "whole")]
    assert names[0] <= names[1] and (names[0] == names[1] or case in ("adapted tied head", "computed positions"))
    if settings:
        output_of("export", run.id, "--format", "peft", "--out", tmp_path / "adapter")
        kind = {"t5": "ForSeq2SeqLM", "marian": "ForSeq2SeqLM", "whisper": ""}.get(model_type, "ForCausalLM")
        networks.append(getattr(peft, f"AutoPeftModel{kind}").from_pretrained(tmp_path / "adapter"))
        assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")) > 256
    rows = labelled("t5" if model_type == "marian" else model_type, tmp_path / "whole")
    assert abs(mean_loss(load(tmp_path / "model"), rows) - scores["loss"]) > 0.01
    for network in networks:
        assert mean_loss(network, rows) == pytest.approx(scores["loss"], abs=2e-5)

    clip = tmp_path / "data/clips/zero_bass_0.flac"
    output_of("sample", run.id, "--prompt", clip if model_type == "whisper" else PAIRS[0]["prompt"], "--out", tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "whole")
    source, start = torch.as_tensor(rows[0].get("input_features", rows[0].get("input_ids")))[None], 0
    if not networks[0].config.is_encoder_decoder:
        source = source[:, : (start := rows[0]["labels"].count(-100) - 1)]
    tokens = networks[0].generate(source, max_new_tokens=5, forced_eos_token_id=None)[0, start:]
    assert (tmp_path / "0.txt").read_text().strip() == tokenizer.decode(tokens, skip_special_tokens=True).strip() != ""


@pytest.mark.parametrize(("model_type", "frozen"), [("gpt2", "nf4"), ("t5", "int8")])
def test_a_lora_on_quantized_weights_with_dropout_resumes_exactly(store, tmp_path, model_type, frozen):
    manifest = write_case(model_type, tmp_path, **({"resid_pdrop": 0.1} if model_type == "gpt2" else {}))
    run, plain = (train(store, manifest, *LORA, f"precision.frozen={dtype}") for dtype in (frozen, "fp32"))
    assert f"frozen layers of the model keep their weights in {frozen}" in log_of(run)
    assert column(run, "loss") == pytest.approx(column(plain, "loss"), rel=0.03)
    assert column(run, "loss") != column(plain, "loss")
    replays_exactly(run, 2)


def test_each_export_continues_a_run_through_init_from(store, tmp_path):
    manifest = write_case("gpt2", tmp_path)
    run, losses = train(store, manifest, *LORA), []
    files = {"safetensors": "", "transformers": "/model.safetensors", "peft": "/adapter_model.safetensors"}
    for layout, name in files.items():
        out = tmp_path / f"{layout}{'' if name else '.safetensors'}"
        output_of("export", run.id, "--format", layout, "--out", out)
        losses += column(train(store, manifest, *LORA, f"init.from={out}{name}", "train.steps=1"), "loss")
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-5) and losses[0] < column(run, "loss")[0] - 0.01
    result = cli_with_workers("export", run.id, "--format", "transformers", "--out", tmp_path / "peft")
    assert result.code == 2 and "holds a peft adapter" in result.err


def test_tied_weights_that_differ_are_never_dropped(store, tmp_path):
    manifest = write_case("llama", tmp_path, tie_word_embeddings=True)
    parent = train(store, manifest, *LORA, 'lora.targets=["lm_head"]', "train.steps=2")
    child = train(store, manifest, f"init.from={parent.id}", expect=Exit.BAD_INPUT)
    assert "model.config.tie_word_embeddings = false" in log_of(child)
    untied = "model.config.tie_word_embeddings=false"
    train(store, manifest, f"init.from={parent.id}", untied, "train.steps=1")
    assert "model/model.embed_tokens.weight" in tensors(
        train(store, manifest, 'train.only=["lm_head.*"]', "train.steps=1")
    )

    weights = load_file(file := tmp_path / "model/model.safetensors")
    save_file(weights | {"lm_head.weight": -weights["model.embed_tokens.weight"]}, file)
    assert "hold different values" in log_of(train(store, manifest, expect=Exit.BAD_INPUT))
    train(store, manifest, untied, "train.steps=1")


@pytest.mark.parametrize("model_type", ["mamba", "phimoe", "gemma3"])
def test_every_default_adapter_learns(store, tmp_path, model_type):
    run = train(store, write_case(model_type, tmp_path), *LORA, "train.steps=1")
    learned = [bool(tensor.any()) for name, tensor in tensors(run).items() if "lora_B" in name]
    assert learned and all(learned)
