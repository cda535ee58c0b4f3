"""Training runs of Pyramid Flow, on tiny models in the published layout and on each form of data."""

import json
from unittest import mock

import diffusers
import published
import pytest
import torch
import transformers
from helpers import PYRAMID, ROOT, check_error, cli, cli_with_workers, column, log_of, options, replays_exactly, train
from PIL import Image
from safetensors.torch import load_file

from runner.errors import Exit
from runner.hub.revisions import PinnedRevisions
from runner.manifest.resolve import resolve
from runner.media.video import read_video
from runner.recipes.pyramid.objective import PyramidFlowObjective
from runner.storage import Location
from runner.train import tasks

BRIEF = ("train.steps=4", "train.global_batch=4", "train.micro_batch=4", "log.every=1", "checkpoint.every=2")
BRIEF += ("schedule.warmup_steps=0", "sample.count=1", "sample.steps=2", "sample.later_steps=2", "ema.every=1")
IMAGE = ROOT / "runner/demo/video/red_square.png"
WEIGHTS = "diffusion_transformer_384p/diffusion_pytorch_model.safetensors"


@pytest.fixture
def whole_clips(tmp_path):
    """The demo's manifest without the temporal pyramid."""
    (tmp_path / "whole.toml").write_text(f'extends = "{PYRAMID}"\nunset = ["objective.temporal"]')
    return tmp_path / "whole.toml"


def sampled(run, out, **inputs):
    spec = run.latest().spec.manifest.sample.dump() | {"prompts": ["a red car"], **inputs}
    return out / tasks.sample(run.folder.uri, run.checkpoint().step, spec, str(out))["files"][0]["file"]


def frames_of(file):
    return read_video(Location.of(file), 999).frames


@pytest.mark.parametrize("variant", ["flux", "sd3"])
def test_a_published_folder_trains_on_real_video_and_is_exported_in_its_layout(store, real_data, tmp_path, variant):
    settings = (*BRIEF, *published.pyramid(tmp_path / "in", variant), f"data.uri={real_data}/video")
    settings += ("data.buckets.sizes=[[64,64]]", "model.latent_shift=[0,0]", "model.latent_scale=[2,3]")
    before, run = load_file(tmp_path / "in" / WEIGHTS), train(store, PYRAMID, *settings, "optimizer.lr=1e-3")
    assert frames_of(f"{run.samples}/step-00000004/0.mp4").shape == (17, 3, 64, 64)
    replays_exactly(run, 2)

    tasks.export(run.folder.uri, 4, "diffusers", "live", str(tmp_path / "out"))
    after = load_file(tmp_path / "out" / WEIGHTS)
    torch.testing.assert_close(after, before, atol=4e-3, rtol=0)
    assert not torch.equal(after["proj_out.weight"], before["proj_out.weight"])
    tasks.export(run.folder.uri, 4, "diffusers", "live", str(tmp_path / "out"), "bf16")
    rounded = {key: tensor.bfloat16() for key, tensor in after.items()}
    torch.testing.assert_close(load_file(tmp_path / "out" / WEIGHTS), rounded, atol=0, rtol=0)
    assert not [*tmp_path.rglob("*.bak")]
    ours, theirs = (
        json.loads((tmp_path / side / WEIGHTS).with_name("config.json").read_text()) for side in ("out", "in")
    )
    assert ours.pop("pos_embed_type", None) == {"sd3": "sincos", "flux": None}[variant]
    assert ours.pop("_class_name").startswith("Pyramid") and ours | {"use_temporal_causal": True} == theirs
    assert "has no kohya form" in cli("export", run.id, "--format", "kohya", "--out", tmp_path / "no").err

    # The original's training checkpoint, sampled without a run, and then continued.
    tasks.export(run.folder.uri, 4, "original", "ema", str(tmp_path / "ema"))
    checkpoint = load_file(tmp_path / "ema" / WEIGHTS)
    torch.save({f"dit.{key}": values for key, values in checkpoint.items()}, tmp_path / "pytorch_model_fsdp.bin")
    settings += (f"init.from={tmp_path}/pytorch_model_fsdp.bin",)
    for source, sets in ((PYRAMID, settings), (run.id, ())):
        out = tmp_path / f"{len(sets)} settings"
        assert cli_with_workers("sample", source, *options("--set", sets), "--prompt", "a", "--out", out).code == 0
    assert len({file.read_bytes() for file in tmp_path.glob("* settings/0.mp4")}) == 1
    again = train(store, PYRAMID, *settings, "optimizer.lr=0", "train.steps=1", "unset=sample")
    tasks.export(again.folder.uri, 1, "original", "live", str(tmp_path / "again"))
    torch.testing.assert_close(load_file(tmp_path / "again" / WEIGHTS), checkpoint, atol=0, rtol=0)


@pytest.mark.parametrize("variant", ["flux", "sd3"])
@torch.no_grad()
def test_text_features_are_those_of_padded_and_masked_encoders(tmp_path, variant):
    spec = resolve(PYRAMID, [*published.pyramid(tmp_path, variant), "data.buckets.sizes=[[64,64]]"]).manifest.model.text
    encoder, suffixes = (
        spec.build(PinnedRevisions({}), torch.device("cpu")),
        ["", "_2", "_3"][: 2 if variant == "flux" else 3],
    )

    def run(kind, suffix, text, length, masked):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / f"tokenizer{suffix}")
        given = tokenizer(text, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        model = kind.from_pretrained(tmp_path / f"text_encoder{suffix}")
        return model(given.input_ids, given.attention_mask if masked else None), given.attention_mask[0].bool()

    for text in ("", "a red car", "a blue cross " * 60):
        hidden, mask = run(transformers.T5EncoderModel, suffixes[-1], text, spec.max_tokens, True)
        torch.testing.assert_close(encoder.context(text), hidden.last_hidden_state[0, mask])
        if variant == "flux":
            pooled = run(transformers.CLIPTextModel, "", text, 77, False)[0].pooler_output
        else:
            kind = transformers.CLIPTextModelWithProjection
            pooled = torch.cat([run(kind, suffix, text, 77, False)[0].text_embeds for suffix in suffixes[:2]], 1)
        torch.testing.assert_close(encoder.pooled(text), pooled[0])


def test_the_demo_trains_on_real_video_and_samples_images_video_and_from_an_image(store, real_data, tmp_path):
    run = train(store, PYRAMID, *BRIEF, "train.steps=40", f"data.uri={real_data}/video")
    assert sum(column(run, "loss")[-10:]) < 0.9 * sum(column(run, "loss")[:10])
    assert Image.open(sampled(run, tmp_path / "still", frames=1, width=64, height=32)).size == (64, 32)
    frames = frames_of(sampled(run, tmp_path / "from", image=str(IMAGE), frames=7)).float()
    first = torch.tensor(Image.open(IMAGE).get_flattened_data()).view(32, 32, 3).permute(2, 0, 1)
    assert len(frames) == 7 and (frames[0] - first).abs().mean() < 8 < (frames[-1] - first).abs().mean()


def batches_of(store, *arguments):
    with mock.patch.object(
        PyramidFlowObjective, "prepare", autospec=True, side_effect=PyramidFlowObjective.prepare
    ) as prepare:
        run = train(store, *arguments)
    return run, [call.args[1] for call in prepare.call_args_list]


def test_images_train_in_their_buckets_through_any_autoencoder(store, whole_clips, tmp_path):
    diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(8,) * 4,
        norm_num_groups=4,
    ).save_pretrained(tmp_path / "vae")
    sizes = [(90, 70), (300, 100), (70, 70), (200, 120)]
    for number, size in enumerate(sizes):
        Image.open(IMAGE).resize(size).save(tmp_path / f"{number}.png")
    rows = (json.dumps({"image": f"{number}.png", "text": "a square"}) for number in range(len(sizes)))
    (tmp_path / "images.jsonl").write_text("\n".join(rows))
    settings = ("model.vae.type=image", f"model.vae.pretrained={tmp_path}", "model.vae.channels=4", "model.reads=image")
    settings += ("model.pixel_frames=1", f"data.uri={tmp_path}/images.jsonl", "data.buckets.sizes=[[64,64],[128,64]]")
    run, batches = batches_of(store, whole_clips, *BRIEF, *settings)
    assert all(len({clip.size for clip in batch}) == 1 for batch in batches)
    found = {(clip.size, clip.latents.mean.shape[2:]) for batch in batches for clip in batch}
    assert found == {((8, 8), (8, 10)), ((8, 8), (8, 8)), ((8, 16), (8, 24)), ((8, 16), (9, 16))}
    assert (run.samples / "step-00000004/0.png").exists()


def test_precomputed_latents_and_text_train_with_dropped_captions(store, whole_clips, tmp_path):
    rows = []
    for number, frames in enumerate((5, 7, 3, 3)):
        torch.save(torch.full((1, 12, frames, 8, 8), float(number)).bfloat16(), tmp_path / f"{number}.pt")
        text = {"prompt_embed": torch.ones(1, 8, 32), "prompt_attention_mask": (torch.arange(8) <= number)[None].long()}
        torch.save(text | {"pooled_prompt_embed": torch.ones(1, 32)}, tmp_path / f"text{number}.pt")
        rows.append(
            {"video": "gone.mp4", "text": "two words", "latent": f"{number}.pt", "text_fea": f"text{number}.pt"}
        )
    del rows[0]["text_fea"]
    (tmp_path / "clips.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = (*BRIEF, "model.reads=latent", "model.stored_text=true", f"data.uri={tmp_path}/clips.jsonl")
    run, batches = batches_of(store, whole_clips, *settings, "objective.drop_text=0.5")
    clips = [clip for batch in batches for clip in batch]
    found = {(float(c.latents.mean.max()), c.latents.mean.shape[1], len(c.prompt.context)) for c in clips}
    assert found == {(0, 5, 3), (1, 5, 2), (2, 3, 3), (3, 3, 4)} and None not in column(run, "loss")

    torch.save(torch.zeros(1, 16, 3, 8, 8), tmp_path / "2.pt")
    torch.save({"prompt_embed": torch.ones(1, 8, 32)}, tmp_path / "text3.pt")
    log = log_of(train(store, whole_clips, *settings, expect=Exit.BAD_INPUT))
    assert "holds latents of [16, 3, 8, 8]" in log and "has text features that lack" in log


def test_a_row_may_choose_its_frames(store, tmp_path):
    rows = [{"video": "red_square_left_0.mp4", "text": "a", "frames": frames} for frames in ([0, 2, 4], [4, 2, 0])]
    (tmp_path / "clips.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = (f"data.uri={tmp_path}/clips.jsonl", "data.root=demo://video/moving", "data.columns.indices=frames")
    _, batches = batches_of(store, PYRAMID, *BRIEF, *settings)
    first, second = (clip.latents.mean for clip in batches[0][:2])
    assert first.shape[1] == 3 and torch.equal(first, second.flip(1)) and not torch.equal(first, second)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.micro_batch=2"], "need a multiple of 4"),
        (["data.repeat=2", "train.micro_batch=4"], "must divide a clip's 5 units"),
        (["objective.temporal.unit_frames=3"], "does not divide 4 latent frames"),
        (["objective.temporal.rounds=2"], "does not divide the 1 micro-batches"),
        (["objective.boundaries=[0,0.5,1]", "objective.shares=[1,1]"], "must make three stages"),
        (["objective.gamma=0.5"], "gamma"),
        (["data.buckets.sizes=[[48,32]]"], "takes multiples of 32"),
        (["sample.steps=[2,2]"], "there are 3 stages"),
        (["sample.width=64"], "together"),
    ],
)
def test_check_names_the_mistake(settings, message):
    assert message in check_error(PYRAMID, *settings)
