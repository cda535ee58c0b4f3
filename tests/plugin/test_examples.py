"""The language-model example and the guide that quotes it. test_install.py runs the spiral example."""

import json
import re

import pytest
import torch
import transformers
from helpers import ROOT, options
from installed import runner_with

from benchmarks.word_tokenizer import VOCABULARY, tokenizer

EXAMPLE = ROOT / "examples/language_model"


def test_the_guide_quotes_the_example_exactly():
    quotes = re.findall(
        r"^```\w+\n# (language_model/\S+)\n(.*?)^```", (ROOT / "docs/plugins.md").read_text(), re.M | re.S
    )
    assert len(quotes) >= 8
    for file, code in quotes:
        assert all(part.strip() in (EXAMPLE / file).read_text() for part in code.split("\n\n\n")), code


@pytest.mark.full
def test_it_fine_tunes_a_pretrained_model_samples_and_exports_for_transformers(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=len(VOCABULARY), tie_word_embeddings=True, initializer_range=0.2
    )
    torch.manual_seed(0)
    (base := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path / "base", max_shard_size="50KB")
    (words := tokenizer("<s> $A", 64)).add_special_tokens({"eos_token": "</s>"})
    words.save_pretrained(tmp_path / "base")
    (tmp_path / "text.csv").write_text("text\na red square moves left\na blue cross moves up\n")

    runner = runner_with(EXAMPLE, tmp_path)
    runner("new", "language-model", "as-shipped")
    assert str(EXAMPLE / "language_model/facts.csv") in (tmp_path / "as-shipped/language_model.toml").read_text()
    plan = runner("check", "as-shipped/language_model.toml")
    assert ", from pretrained weights\n" in plan and "the pretrained weights, devices." in plan
    runner("new", "language-model", "mine", "--data", "text.csv")
    settings = ["model.pretrained=./base", 'sample.prompts=["a red"]', "optimizer.lr=0.02", "log.every=1"]
    runner("launch", "mine/language_model.toml", "--run-id", "r", *options("--set", settings))
    ids = torch.tensor([[*words(t).input_ids, 2] for t in ("a red square moves left", "a blue cross moves up")])
    first = json.loads(runner("metrics", "r").splitlines()[0])["loss"]
    assert first == pytest.approx(base(ids, labels=ids).loss.item(), rel=1e-4)
    assert (tmp_path / "runs/r/samples/step-00000030/0.txt").read_text() == "a red square moves left"

    runner("export", "r", "--format", "hf_folder", "--out", "tuned")
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned(ids).logits[:, 2:-1].argmax(-1).tolist() == ids[:, 3:].tolist()
