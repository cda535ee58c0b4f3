"""A plugin that wraps a transformers language model, which has tied embeddings and non-persistent rotary buffers."""

import pytest
import torch
import transformers
from helpers import column, log_of, results, resume, train
from toy import Regression
from toy_specs import ToyModel

from runner.errors import Exit, UserError
from runner.hub.files import open_weights
from runner.manifest.resolve import resolve
from runner.plugin import LossTerm
from runner.storage import Location
from runner.train import tasks

TOKEN_IDS = torch.arange(12)[None]


def loss_of(network):
    return network(TOKEN_IDS, labels=TOKEN_IDS, use_cache=False).loss


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Save a tiny Llama in bf16, and turn the toy recipe into a plugin that fine-tunes it on one sentence."""
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True, initializer_range=0.5)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder := tmp_path / "llama")

    def build(spec):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))

    def pretrained_weights(spec, revisions):
        return open_weights(Location.of(revisions.file(str(folder), None, "model.safetensors")[0]))

    def loss(objective, phase, networks, inputs, carry):
        return {"error": LossTerm(loss_of(networks["model"]) * inputs[2].sum())}

    monkeypatch.setattr(ToyModel, "build", build)
    monkeypatch.setattr(ToyModel, "pretrained_weights", pretrained_weights)
    monkeypatch.setattr(ToyModel, "repeated_blocks", lambda spec, network: list(network.model.layers))
    monkeypatch.setattr(Regression, "loss", loss)
    return folder


def pretrained_loss(folder):
    return loss_of(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)).item()


@pytest.mark.parametrize("on_meta", [False, True], ids=["built whole", "with an initializer"])
@pytest.mark.parametrize("settings", [(), ("lora.rank=2", "train.activation_checkpointing=true")], ids=["full", "lora"])
def test_it_trains_from_the_pretrained_weights_and_resumes_exactly(store, toy, folder, monkeypatch, settings, on_meta):
    if on_meta:
        monkeypatch.setattr(ToyModel, "initializer", lambda spec: lambda network, name: None)
    run = train(store, toy, *settings)
    first, *_, last = column(run, "loss")
    assert first == pytest.approx(pretrained_loss(folder), rel=1e-5) and last < 0.9 * first
    assert results(resume(train(store, toy, *settings, stop_after=5))) == results(run)
    assert "parameters" in tasks.check_model(resolve(toy, settings).dump())[0][0]


def test_a_lora_resumes_on_pretrained_weights_that_were_not_pinned(store, toy, folder, monkeypatch):
    weights = Location.of(folder / "model.safetensors")
    monkeypatch.setattr(ToyModel, "pretrained_weights", lambda spec, revisions: open_weights(weights))
    assert results(resume(train(store, toy, "lora.rank=2", stop_after=5))) == results(train(store, toy, "lora.rank=2"))


@pytest.mark.parametrize("on_meta", [False, True], ids=["built whole", "with an initializer"])
def test_from_pretrained_in_build_is_an_error_that_gives_the_remedy(store, toy, folder, monkeypatch, on_meta):
    monkeypatch.setattr(ToyModel, "build", lambda spec: transformers.AutoModelForCausalLM.from_pretrained(folder))
    if on_meta:
        monkeypatch.setattr(ToyModel, "initializer", lambda spec: lambda network, name: None)
    log = log_of(train(store, toy, expect=Exit.BAD_INPUT))
    assert "from_pretrained()" in log and "pretrained_weights()" in log and "Traceback" not in log
    with pytest.raises(UserError, match="from its config"):
        tasks.check_model(resolve(toy).dump())
