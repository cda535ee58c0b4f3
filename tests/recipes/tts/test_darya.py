"""Darya's checkpoints and datasets, and its pretrained text encoder."""

import io
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from helpers import (
    SHORT,
    STAGE1,
    cli_with_workers,
    few_clips,
    hub_required,
    log_of,
    options,
    tensors,
    train,
)
from pyarrow import parquet
from recorded import checkpoint_in_layout
from safetensors.torch import save_file

from benchmarks.word_tokenizer import VOCABULARY, tokenizer
from runner.checkpoint.init_weights import of_network
from runner.errors import Exit
from runner.hub.revisions import PinnedRevisions
from runner.hub.weights import read_tensors
from runner.manifest.resolve import resolve
from runner.recipes.tts.data import SpeechDataset
from runner.recipes.tts.encoders.config import TextEncoderSpec
from runner.recipes.tts.encoders.pretrained_text import pretrained_text

BRIEF = (*SHORT, "unset=eval", "data.held_out=0.0", "train.steps=1")
STORED = (*BRIEF, 'model.codec={type="precomputed", dim=52, frame_rate=12.5}')
TEXT = 'model.text={type="modernbert", width=32, layers=4, heads=2, mlp_width=48, vocabulary=333}'
SIZES = ("model.width=64", "model.mlp_width=96", "model.time_features=32", "model.modulation_rank=8", TEXT)
SPEAKER = 'model.speaker={encoder={type="precomputed", dim=192}}'


def stored_rows(folder, *latents):
    for number, values in enumerate(latents):
        torch.save(values, folder / f"{number}.pt")
    torch.save(torch.ones(192), folder / "voice.pt")
    rows = (f"{number}.pt,voice.pt,text {number}" for number in range(len(latents)))
    (folder / "metadata.csv").write_text("\n".join(["latents,speaker_vector,text", *rows]))
    return f"data.uri={folder}/metadata.csv"


@pytest.fixture
def trained_on(monkeypatch):
    """A function that returns the latents of every row that training has read since the last call."""
    seen, read = {}, SpeechDataset._read
    monkeypatch.setattr(SpeechDataset, "_read", lambda self, row: seen.setdefault(row, read(self, row)))
    return lambda: [seen.pop(row).latents for row in sorted(seen)]


def test_a_darya_checkpoint_is_imported_trained_and_exported(store, tmp_path):
    theirs = checkpoint_in_layout("darya")
    torch.save(theirs, tmp_path / "model_state.pt")
    settings = (*STORED, *SIZES, SPEAKER, stored_rows(tmp_path, torch.randn(5, 52), torch.randn(52, 7)))
    run = train(store, STAGE1, *settings, f"init.from={tmp_path}/model_state.pt", "optimizer.lr=1e-4")
    ours = of_network("model", tensors(run))
    for our_name, their_name in {
        "blocks.1.mlp_modulation.up.2.bias": "blocks.1.mlp_adaln.gate_up.bias",
        "blocks.0.attention_modulation.down.0.weight": "blocks.0.attention_adaln.shift_down.weight",
        "blocks.2.attention.text_value.weight": "blocks.2.attention.wv_text.weight",
        "blocks.2.attention.key.weight": "blocks.2.attention.wk.weight",
        "context_proj.weight": "cond_proj.weight",
        "valid_proj.weight": "valid_audio_proj.weight",
    }.items():
        torch.testing.assert_close(ours[our_name], theirs[their_name], atol=2e-4, rtol=0)

    assert (
        cli_with_workers("export", run.id, "--format", "original", "--weights", "live", "--out", tmp_path / "out").code
        == 0
    )
    back, extra = (torch.load(tmp_path / "out" / name) for name in ("model_state.pt", "extra_state.pt"))
    unused = {key: torch.zeros_like(values) for key, values in theirs.items() if key.startswith("reference_proj")}
    torch.testing.assert_close(back, theirs | unused, atol=2e-4, rtol=0)
    torch.testing.assert_close(extra, {"step": 0, "ema": back}, atol=0, rtol=0)
    assert not torch.equal(back["out_proj.weight"], theirs["out_proj.weight"])

    # Darya's other two checkpoint files give the same sample, without a run.
    save_file({f"_orig_mod.{key}": values for key, values in back.items()}, tmp_path / "model.safetensors")

    def sampled(source, *arguments):
        return cli_with_workers("sample", source, "--prompt", "one", "--out", tmp_path / "s", *arguments)

    voice = options("--input", ("seconds=1", f"voice={tmp_path}/voice.pt"))
    assert sampled(run.id, "--weights", "live", *voice).code == 0
    expected = np.load(tmp_path / "s/0.npy")
    for file in ("out/extra_state.pt", "model.safetensors"):
        sets = options("--set", (*settings, f"init.from={tmp_path / file}", "data.uri=nowhere"))
        assert sampled(STAGE1, *sets, *voice).code == 0 and (np.load(tmp_path / "s/0.npy") == expected).all()
    assert "Set the input seconds" in sampled(STAGE1, *sets).err and len(store.runs()) == 1
    assert "no statistics" in sampled(STAGE1, *sets, *voice, "--set", "model.codec.standardize=true").err


def test_a_model_that_darya_cannot_build_is_not_exported(store, tmp_path):
    run = train(store, STAGE1, *STORED, stored_rows(tmp_path, torch.randn(5, 52)))
    result = cli_with_workers("export", run.id, "--format", "original", "--out", tmp_path / "out")
    assert result.code == 2 and 'only "modernbert"' in result.err and not (tmp_path / "out").exists()


def test_latents_may_be_stored_channels_first_and_a_square_array_is_not_guessed(store, tmp_path, trained_on):
    latents = [torch.randn(frames, 52) for frames in (5, 60, 52)]
    train(store, STAGE1, *STORED, stored_rows(tmp_path, latents[0].T, latents[1].T[None]))
    torch.testing.assert_close(trained_on(), latents[:2])
    data = stored_rows(tmp_path, *(values.T for values in latents))
    assert "2.pt is square" in train(store, STAGE1, *STORED, data, expect=Exit.BAD_INPUT).status()["message"]
    train(store, STAGE1, *STORED, data, "model.codec.layout=channels_first")
    torch.testing.assert_close(trained_on(), latents)


@pytest.mark.parametrize("cache", ["true", "false"])
def test_a_merged_row_concatenates_the_rows_that_it_names_across_shards(store, tmp_path, trained_on, cache):
    def write(shard, *rows):
        table = [{"key": key, "text": key, "merged": merged, "latents": pickled(own)} for key, merged, own in rows]
        parquet.write_table(pa.Table.from_pylist(table), tmp_path / f"data/{shard}.parquet")

    def pickled(values):
        torch.save(values, file := io.BytesIO())
        return None if values is None else file.getvalue()

    (tmp_path / "data").mkdir()
    a, b, other = (torch.randn(frames, 52) for frames in (3, 4, 6))
    settings = (*STORED, f"data.uri={tmp_path}/data", f"data.cache={cache}")
    write(0, ("a", "❌", a.T), ("both", "b➕a", None))  # noqa: RUF001
    for second in (b, other):
        write(1, ("b", "❌", second))
        assert "1 row: using the files of other rows" in log_of(train(store, STAGE1, *settings))
        torch.testing.assert_close(trained_on(), [a, torch.cat([second, a]), second])
    write(1, ("c", "❌", b))
    result = cli_with_workers("check", STAGE1, "--data", *options("--set", settings))
    assert result.code == 2 and 'names "b" in "merged", which no row' in result.err


@pytest.fixture
def pretrained_bert(tmp_path):
    torch.manual_seed(0)
    ids = {
        "pad_token_id": 0,
        **dict.fromkeys(("bos_token_id", "cls_token_id"), 1),
        **dict.fromkeys(("eos_token_id", "sep_token_id"), 2),
    }
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 3}
    config = transformers.ModernBertConfig(
        **ids, **sizes, vocab_size=len(VOCABULARY), local_attention=4, initializer_range=0.5
    )
    model, words = transformers.ModernBertForMaskedLM(config).eval(), tokenizer("<s> $A </s>", 64)
    words.bos_token, words.eos_token = "<s>", "</s>"
    for part in (model, words):
        part.save_pretrained(tmp_path / "bert")
    text = {"type": "modernbert", "pretrained": str(tmp_path / "bert"), "width": 16, "heads": 2, "mlp_width": 24}
    text |= {"layers": 3, "vocabulary": len(VOCABULARY), "pad_id": 0}
    return model.model, [f"model.text.{key}={json.dumps(value)}" for key, value in text.items()]


def assert_same_hidden_states(ours, theirs, vocabulary):
    ids, mask = torch.randint(3, vocabulary, (2, 12)), torch.arange(12) < torch.tensor([[12], [7]])
    with torch.no_grad():
        torch.testing.assert_close(ours(ids, mask)[mask], theirs(ids, mask).last_hidden_state[mask], atol=1e-4, rtol=0)


def test_a_text_encoder_starts_from_its_pretrained_weights_and_trains(store, tmp_path, pretrained_bert):
    theirs, text = pretrained_bert
    settings = (*BRIEF, *text, f"data.uri={few_clips(tmp_path / 'data', 4)}")
    run = train(store, STAGE1, *settings, "optimizer.lr=0")
    network = resolve(STAGE1, settings).manifest.model.build()
    network.load_state_dict(of_network("model", tensors(run)))
    assert_same_hidden_states(network.text_encoder.eval(), theirs, len(VOCABULARY))

    transformers.AutoTokenizer.from_pretrained(tmp_path / "bert").save_pretrained(tmp_path / "mine")
    own = (f"model.text.tokenizer={tmp_path}/mine", "model.text.vocabulary=300", "model.text.layers=2")
    weights = of_network("model", tensors(train(store, STAGE1, *settings, *own, "optimizer.lr=1e-5")))
    table = weights["text_encoder.bert.embeddings.tok_embeddings.weight"]
    assert (table[1:] - theirs.embeddings.tok_embeddings.weight.mean(0)).std().item() == pytest.approx(0.02, rel=0.1)
    moved = weights["text_encoder.bert.layers.1.mlp.Wi.weight"] - theirs.layers[1].mlp.Wi.weight
    assert 0 < moved.abs().max() < 2e-5 and not any("bert.layers.2" in key for key in weights)
    wrong = train(store, STAGE1, *settings, "model.text.heads=4", expect=Exit.BAD_INPUT)
    assert "heads is 4. Set it to 2." in wrong.status()["message"]


@pytest.mark.exhaustive
def test_the_published_modernbert_gives_the_same_hidden_states_as_in_transformers():
    name, sizes = "answerdotai/ModernBERT-base", {"width": 768, "heads": 12, "mlp_width": 1152, "layers": 22}
    spec = TextEncoderSpec.of("modernbert", pretrained=name, **sizes, vocabulary=50368, pad_id=50283)
    with hub_required():
        weights = pretrained_text(spec, PinnedRevisions({}))
    ours = spec.build().eval()
    ours.load_state_dict(
        {key.removeprefix("text_encoder."): v for key, v in read_tensors(weights, weights.meta_tensors).items()}
    )
    assert_same_hidden_states(ours, transformers.AutoModel.from_pretrained(name), 50_000)
