"""Training runs of the next-scale recipe, after its own tokenizer stage and on files in the published layouts."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import published
import pytest
import torch
import transformers
from helpers import (
    NEXT_SCALE,
    ROOT,
    STAGE1,
    TOKENIZER,
    check_error,
    cli,
    cli_with_workers,
    column,
    log_of,
    options,
    replays_exactly,
    resume,
    tensors,
    train,
)
from PIL import Image
from safetensors.torch import load_file

from benchmarks.word_tokenizer import WORDS
from runner.checkpoint.init_weights import of_network
from runner.diffusion.encoders.config import PromptEncoderSpec
from runner.errors import Exit
from runner.hub.revisions import PinnedRevisions
from runner.manifest.resolve import resolve
from runner.media.images import read_image
from runner.models.random_init import build_network
from runner.recipes.next_scale.tokenizer.images import centre_square
from runner.runs.store import Store
from runner.storage import Location
from runner.train import tasks

DEMO, CPU = ROOT / "runner/demo/pictures", torch.device("cpu")
BRIEF = ("train.steps=4", "train.global_batch=4", "train.micro_batch=2", "log.every=1", "checkpoint.every=2")
BRIEF += ("sample.count=2", "data.take=0.25")
NO_UPDATE = ("optimizer.lr=0", "train.steps=1")


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("runs"))
    run = train(store, NEXT_SCALE, "data.held_out=0.2", set_all=BRIEF)
    return SimpleNamespace(store=store, run=run, tokenizer=store.find("next-scale-tokenizer"))


@pytest.fixture
def var(chain, tmp_path):
    """Settings for a run with no earlier stage, on a tokenizer as VAR publishes it."""
    weights = of_network("model", tensors(chain.tokenizer)) | {"quantize.ema_vocab_hit_SV": torch.zeros(10, 64)}
    (tmp_path / "var").mkdir()
    torch.save(weights, tmp_path / "var/vae_ch160v4096z32.pth")
    (tmp_path / "alone.toml").write_text(f'extends = "{NEXT_SCALE}"\nunset = ["init"]')
    return (tmp_path / "alone.toml", *BRIEF, "data.held_out=0.2", f"model.tokenizer.pretrained={tmp_path}/var")


def test_the_tokenizer_logs_its_quality_and_shows_images_next_to_their_reconstructions(chain):
    last = chain.tokenizer.metrics()[-1]
    assert (
        last["psnr"] == pytest.approx(10 * np.log10(4 / last["loss/mse"]), abs=1e-4) and 0 < last["codes_used"] <= 100
    )
    assert last["loss"] == pytest.approx(0.2 * last["loss/l1"] + last["loss/mse"] + last["loss/vq"])
    assert Image.open(f"{chain.tokenizer.samples}/step-00000004/1.png").size == (64, 32)


def test_the_first_stages_tokenizer_encodes_as_its_published_form_does(chain, var):
    assert "The tokenizer comes from next-scale-tokenizer" in log_of(chain.run)
    assert column(train(chain.store, *var), "loss") == column(chain.run, "loss")
    last = chain.run.metrics()[-1]
    by_scale = sum(side**2 * last[f"eval/L_{side}"] for side in (1, 2, 3, 5, 8)) / 103
    assert (
        by_scale == pytest.approx(last["eval/L_mean"]) == last["eval/loss"] and last["eval/L_tail"] == last["eval/L_8"]
    )
    assert "L_tail" not in chain.run.metrics()[0] and chain.run.best().step == 4


@pytest.mark.full
def test_a_run_keeps_a_copy_of_its_tokenizer_and_passes_it_on_to_a_higher_resolution(store, tmp_path):
    run = train(store, NEXT_SCALE, "data.held_out=0.2", set_all=BRIEF)
    store.find("next-scale-tokenizer").remove()
    store.cache.remove()
    replays_exactly(run, 2)

    larger = ("model.scales=[1,2,3,4,6,9,12]", f"init.from={run.id}", "data.held_out=0.2", *BRIEF)
    later = train(store, NEXT_SCALE, *larger, *NO_UPDATE)
    before, after = tensors(run), tensors(later)
    assert after["model/lvl_embed.weight"].shape == (7, 96) and after["model/lvl_embed.weight"][5:].std() > 0.03
    torch.testing.assert_close(
        after | {"model/lvl_embed.weight": after["model/lvl_embed.weight"][:5]}, before, atol=0, rtol=0
    )
    result = cli("launch", NEXT_SCALE, *options("--set", [f"init.from={later.id}"]))
    assert result.code == 2 and "has 5 entries, but init.from has 7" in result.err

    run.remove()
    result = cli("sample", later.id, "--prompt", "a/../b", "--input", "top_k=1", "--out", tmp_path / "out")
    assert result.code == 0 and Image.open(tmp_path / "out/0.png").size == (48, 48)
    (kept,) = Path(later.folder.uri).glob("encoders/*")
    kept.write_bytes(kept.read_bytes()[:-1] + b"x")
    assert f"{kept} is missing or was altered" in log_of(resume(later, "train.steps=2", expect=Exit.BAD_INPUT))


def test_it_resumes_exactly_within_a_curriculum_epoch_and_a_progressive_stage(chain, var):
    settings = ("data.order.type=curriculum", "data.order.portion=0.8", "train.steps=12", "objective.keep_tokens=80")
    settings += (
        "objective.progressive={until=0.9, first_scale=0, ramp=0.3}",
        "checkpoint.every=5",
        "checkpoint.keep=9",
    )
    run = train(chain.store, *var, *settings, "sample.every=3", "eval.every=4", "model.drop_path=0.3")
    before, after = run.metrics()[5:7]
    assert before["epoch"] % 1 and all("L_3" in record and "L_5" not in record for record in (before, after))
    assert "L_2" not in run.metrics()[0] and "L_tail" in run.metrics()[-1]
    resumed = resume(train(chain.store, *var, *settings, "eval.every=4", "model.drop_path=0.3", stop_after=6))
    assert column(resumed, "loss") == column(run, "loss")
    torch.testing.assert_close(tensors(resumed), tensors(run), atol=0, rtol=0)


def test_a_star_checkpoint_loads_and_one_without_cross_attention_starts_unchanged(chain, var, tmp_path):
    weights = of_network("model", tensors(chain.run))
    unused = {"class_emb.weight": torch.ones(9, 96), "blocks.0.attn.zero_k_bias": torch.zeros(96)}
    checkpoint = {
        "epoch": 1,
        "trainer": {"var_wo_ddp": weights | unused, "vae_local": {"a": torch.ones(1)}},
        "args": {},
    }
    torch.save(checkpoint, tmp_path / "star.pth")
    run = train(chain.store, *var, *NO_UPDATE, f"init.from={tmp_path}/star.pth")
    torch.testing.assert_close(of_network("model", tensors(run)), weights, atol=0, rtol=0)

    torch.save({key: values for key, values in weights.items() if "cross_attn" not in key}, tmp_path / "var.pth")
    start = (*var, *NO_UPDATE, f"init.from={tmp_path}/var.pth")
    assert "cross_attn.q_bias is missing" in log_of(train(chain.store, *start, expect=Exit.BAD_INPUT))
    with_text = train(chain.store, *start, 'init.allow_missing=["*.cross_attn.*"]')
    without = train(chain.store, *start, "model.cross_attention=false")
    assert column(with_text, "loss") == column(without, "loss")
    assert tensors(with_text)["model/blocks.0.cross_attn.mat_q.weight"].any()


def test_the_two_star_files_are_exported_complete_and_sample_as_the_run_does(chain, var, tmp_path):
    for run in (chain.run, chain.tokenizer):
        tasks.export(run.folder.uri, 4, "original", "auto", str(tmp_path / "out"))
    star = torch.load(tmp_path / "out/STAR.pth")["trainer"]["var_wo_ddp"]
    model, ours = chain.run.latest().spec.manifest.model, of_network("model", tensors(chain.run))
    blocks = [f"blocks.{n}.{kind}.zero_k_bias" for n in range(model.depth) for kind in ("attn", "cross_attn")]
    added = {"class_emb.weight": torch.zeros(1001, model.width)} | dict.fromkeys(blocks, torch.zeros(model.width))
    torch.testing.assert_close(star, ours | added, atol=0, rtol=0)
    vae = torch.load(tmp_path / "out/vae_ch160v4096z32.pth")
    assert vae.keys() == torch.load(tmp_path / "var/vae_ch160v4096z32.pth").keys()
    assert vae["quantize.ema_vocab_hit_SV"].shape == (len(model.scales), model.tokenizer.vocabulary)

    def sample(source, out, *arguments):
        return cli_with_workers("sample", source, "--prompt", "a red disc", "--out", tmp_path / out, *arguments)

    files = options("--set", (f"init.from={tmp_path}/out/STAR.pth", f"model.tokenizer.pretrained={tmp_path}/out"))
    assert sample(chain.run.folder, "run").code == sample(NEXT_SCALE, "files", *files).code == 0
    assert (tmp_path / "run/0.png").read_bytes() == (tmp_path / "files/0.png").read_bytes()
    assert "which is a run" in sample(NEXT_SCALE, "no").err and "random weights" in sample(STAGE1, "no").err
    assert "this is a manifest" in sample(NEXT_SCALE, "no", *files, "--step", 4).err
    assert "this is a run" in sample(chain.run.folder, "no", *files).err and not (tmp_path / "no").exists()


def test_the_star_forks_table_and_cached_features_train_as_its_images_do(chain, var, tmp_path):
    published.stable_diffusion_text(tmp_path / "sd")
    text = ("type=clip", f"pretrained={tmp_path}/sd", "width=16", "pooled_width=16", "max_tokens=77")
    shared = (
        *var,
        *(f"model.text.{key}" for key in text),
        "data.take=1.0",
        "data.order.type=window",
        "data.held_out=0",
    )
    shared += ("objective.drop_text=0.5", f"data.uri={tmp_path}/train.csv", f"data.validation={tmp_path}/train.csv")
    tasks.export(chain.tokenizer.folder.uri, 4, "safetensors", "auto", str(tmp_path / "tokenizer.safetensors"))
    tokenizer = build_network(resolve(TOKENIZER).manifest, "model")
    tokenizer.load_state_dict(load_file(tmp_path / "tokenizer.safetensors"))
    clip, rows = (
        transformers.CLIPTextModel.from_pretrained(tmp_path / "sd/text_encoder"),
        ["id,image_save_path,caption"],
    )
    for folder in ("disk", "vae_feature", "clip_feature"):
        (tmp_path / folder / "laion-5b").mkdir(parents=True)
    for number, file in enumerate(sorted(DEMO.glob("*.png"))[::16]):
        shutil.copy(file, tmp_path / f"disk/laion-5b/{number}.png")
        caption = " ".join(WORDS.split()[number : 2 * number + 1])
        rows.append(f"{number},{tmp_path}/disk/laion-5b/{number}.png,{caption}")
        ids = published.tokenizer("<s> $A </s>", 77)(caption, padding="max_length", return_tensors="pt")
        with torch.no_grad():
            features = tokenizer.features(
                centre_square(read_image(Location.of(file)), resolve(TOKENIZER).manifest.model)[None]
            )
            output = clip(ids.input_ids, ids.attention_mask)
        np.save(tmp_path / f"vae_feature/laion-5b/{number}.npy", features[0].numpy())
        arrays = {
            "encoder_hidden_states": output.last_hidden_state,
            "attn_mask": ids.attention_mask,
            "pooled_embed": output.pooler_output,
        }
        np.savez(tmp_path / f"clip_feature/laion-5b/{number}.npz", **{key: a[0].numpy() for key, a in arrays.items()})
    (tmp_path / "train.csv").write_text("\n".join(rows))
    beside = 'data.beside.%s={of="image_save_path", marker="laion-5b", folder="%s", suffix="%s"}'
    stored = ("model.reads=features", beside % ("features", tmp_path / "vae_feature", ".npy"), "model.stored_text=true")
    stored += (
        beside % ("text_features", tmp_path / "clip_feature", ".npz"),
        f"model.tokenizer.pretrained={tmp_path}/tokenizer.safetensors",
    )
    assert column(train(chain.store, *shared, *stored), "loss") == pytest.approx(
        column(train(chain.store, *shared), "loss")
    )


@torch.no_grad()
def test_t5_is_pooled_over_its_padding_too(tmp_path):
    config = transformers.T5Config(
        vocab_size=len(published.VOCABULARY), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    t5, words = transformers.T5ForConditionalGeneration(config).eval(), published.tokenizer("$A </s>", 512)
    for part in (t5, words):
        part.save_pretrained(tmp_path)
    states = t5.encoder(**words("a red car", padding="max_length", max_length=120, return_tensors="pt"))[0][0]
    encoder = PromptEncoderSpec.of("t5", pretrained=str(tmp_path), width=16).build(PinnedRevisions({}), CPU)
    torch.testing.assert_close(
        (encoder.context("a red car"), encoder.pooled("a red car")), (states[:4], states.mean(0))
    )


def test_the_data_of_both_stages_is_checked_before_there_is_a_tokenizer(real_data):
    spec = resolve(NEXT_SCALE, set_all=[f"data.uri={real_data}/images"])
    first, second = tasks.prepare(spec.dump(), None, 1)
    assert (first[-1], second[-2]) == ("Bucket 32x32: 48 rows", "Bucket 32x32: 46 rows")
    assert "captions" in second[-1] and "tokens" not in second[-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.scales=[2,4,8]"], "sides that rise from 1"),
        (["model.tokenizer.vocabulary=128"], "were trained with 64"),
        (["model.tokenizer.pretrained=a/b"], "would replace the tokenizer"),
        (["unset=init"], 'start from a "multiscale_vq" stage'),
        (["objective.keep_tokens=39"], "more than 39 and less than 103"),
        (["objective.progressive.first_scale=4"], "leaves none"),
        (["model.shared_adaln=true", "model.level_table=false"], "needs model.level_table = true"),
        (["unset=eval"], "needs an [eval] table"),
        (["objective.type=vq_reconstruction"], 'is for a "multiscale_vq" model'),
    ],
)
def test_check_names_the_mistake(settings, message):
    assert message in check_error(NEXT_SCALE, *settings)
