"""Training runs of the multi-view recipe, on tiny models in the published layouts."""

import io
import json
import shutil
from types import SimpleNamespace
from unittest import mock

import diffusers
import published
import pytest
import torch
import transformers
from helpers import MULTIVIEW, ROOT, check_error, log_of, replays_exactly, train
from PIL import Image, ImageSequence
from safetensors.torch import load_file, save_file
from short_runs import MOTION_ONLY, MULTIVIEW_BRIEF, few_multiview_clips

from runner.errors import Exit, UserError
from runner.hub.revisions import PinnedRevisions, PretrainedFolder
from runner.manifest.resolve import resolve
from runner.media.animations import write_gif
from runner.media.images import as_tensor
from runner.media.video import read_video
from runner.recipes.multiview.convert import CHECKPOINT
from runner.runs.store import Store
from runner.storage import Location
from runner.train import tasks

DEMO = ROOT / "runner/demo/views"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("multiview")
    merged, settings = published.multiview(folder)
    settings, store = (*MULTIVIEW_BRIEF, *settings, MOTION_ONLY, few_multiview_clips(folder)[1]), Store(folder / "runs")
    return SimpleNamespace(
        folder=folder, merged=merged, settings=settings, store=store, run=train(store, MULTIVIEW, *settings)
    )


def exported(run, layout, out):
    tasks.export(run.folder.uri, run.checkpoint().step, layout, "auto", str(out))
    return load_file(out) if layout == "safetensors" else torch.load(out / CHECKPOINT)["state_dict"]


def test_the_published_layout_is_exported_in_the_dtype_asked_for(tiny, tmp_path):
    tasks.export(tiny.run.folder.uri, None, "original", "auto", str(tmp_path), "bf16")
    assert {tensor.dtype for tensor in torch.load(tmp_path / CHECKPOINT)["state_dict"].values()} == {torch.bfloat16}


def test_the_three_parts_land_where_diffusers_puts_them(tiny, tmp_path):
    run = train(tiny.store, MULTIVIEW, *tiny.settings, "optimizer.lr=0", "train.steps=1")
    ours = exported(run, "safetensors", tmp_path / "all.safetensors")
    theirs = dict(tiny.merged.named_parameters())
    torch.testing.assert_close({key: ours.pop(key) for key in theirs}, theirs, atol=0, rtol=0)
    assert len(ours) > 100 and all(".processor." in key for key in ours) and not run.checkpoints.frozen.folder.exists()
    for key, values in ours.items():
        if "to_q_i2v" in key:
            assert torch.equal(values, theirs[key.replace("processor.to_q_i2v", "to_q")])
        assert values.any() == ("to_q_i2v" in key or "_sp." in key)


def test_it_resumes_exactly_loads_only_the_vae_for_sampling_and_previews_its_first_batch(tiny):
    with mock.patch.object(PretrainedFolder, "load", autospec=True, side_effect=PretrainedFolder.load) as load:
        replays_exactly(tiny.run, 2)
    assert [call.args[1] for call in load.call_args_list] == [diffusers.AutoencoderKL]
    (entry,) = (tiny.run.samples / "first-batch/index.json").read_json()
    color, solid, motion = entry["prompt"].split()[1:]
    views = [read_video(Location.of(DEMO / f"{color}_{solid}_{motion}_0_{n}.mp4"), 4).frames[::2] for n in (0, 1)]
    shown = read_video(tiny.run.samples / "first-batch" / entry["file"], 9).frames
    assert (shown.float() - torch.cat(views, 3)).abs().mean() < 3 and tiny.run.status()["samples"].endswith("3")


@pytest.mark.parametrize("whole", [False, True])
def test_the_original_checkpoint_is_exported_and_imported(tiny, tmp_path, whole):
    weights, checkpoint = (exported(tiny.run, layout, tmp_path / layout) for layout in ("safetensors", "original"))
    tables = [key for key in checkpoint if key.endswith("processor.time_pos_embed.pe")]
    assert checkpoint.keys() == {*tables, *(key for key in weights if "i2v." in key or "motion_modules." in key)}
    theirs = tiny.merged.mid_block.motion_modules[0].transformer_blocks[0].pos_embed.pe
    torch.testing.assert_close(checkpoint[next(key for key in tables if key.startswith("mid"))], theirs)
    assert len(tables) == 22

    if whole:
        tensors = {f"module.{key}": values for key, values in (weights | checkpoint).items()}
        checkpoint = {"epoch": 3, "state_dict": tensors, "optimizer": {"state": {0: {"exp_avg": torch.ones(1)}}}}
    torch.save(checkpoint, tmp_path / "latest.ckpt")
    run = train(
        tiny.store, MULTIVIEW, *tiny.settings, f"init.from={tmp_path}/latest.ckpt", "optimizer.lr=0", "train.steps=1"
    )
    torch.testing.assert_close(exported(run, "safetensors", tmp_path / "again"), weights, atol=0, rtol=0)


def test_a_pickle_that_holds_code_and_a_base_without_cameras_are_refused(tiny, tmp_path):
    torch.save({"state_dict": {}, "config": SimpleNamespace()}, tmp_path / "code.ckpt")
    run = train(tiny.store, MULTIVIEW, *tiny.settings, f"init.from={tmp_path}/code.ckpt", expect=Exit.BAD_INPUT)
    assert "holds more than tensors" in log_of(run)
    shutil.copytree(tiny.folder / "base/unet", tmp_path / "unet")
    (file,) = tmp_path.glob("unet/*.safetensors")
    save_file({key: values.clone() for key, values in load_file(file).items() if "camera" not in key}, file)
    run = train(tiny.store, MULTIVIEW, *tiny.settings, f"model.pretrained={tmp_path}", expect=Exit.BAD_INPUT)
    assert "camera_embedding.linear_1.weight is missing" in log_of(run)


@torch.no_grad()
def test_text_and_images_are_encoded_as_stable_diffusion_and_the_ip_adapter_do(tiny):
    model, cpu = resolve(MULTIVIEW, tiny.settings).manifest.model, torch.device("cpu")
    ids = published.tokenizer("<s> $A </s>", 77)("a red car", padding="max_length", return_tensors="pt").input_ids
    states = transformers.CLIPTextModel.from_pretrained(tiny.folder / "base/text_encoder")(ids).last_hidden_state
    torch.testing.assert_close(model.text.build(PinnedRevisions({}), cpu).context("a red car"), states[0])
    vision = transformers.CLIPVisionModelWithProjection.from_pretrained(tiny.folder / "ip/models/image_encoder")
    mean, std = map(torch.tensor, (transformers.image_utils.OPENAI_CLIP_MEAN, transformers.image_utils.OPENAI_CLIP_STD))
    pixels = ((torch.tensor([1, 0.2, 0]) - mean) / std).view(1, 3, 1, 1).expand(1, 3, 32, 32)
    ours = model.picture.build(PinnedRevisions({}), cpu).embed(Image.new("RGB", (90, 50), (255, 51, 0)))
    torch.testing.assert_close(ours, vision(pixels).image_embeds[0])


def test_each_prompt_is_animated_from_stills(tiny, tmp_path):
    for view in (0, 1):
        shutil.copy(DEMO / f"stills/{view}.png", tmp_path / f"cube_{view}.png")
    spec = tiny.run.latest().spec.manifest.sample.dump() | {"prompts": ["a red car", "../x"], "guidance": 2.0}
    result = tasks.sample(tiny.run.folder.uri, 3, spec | {"stills": str(tmp_path), "name": "cube"}, str(tmp_path))
    assert [(file["file"], file["note"]) for file in result["files"]] == [
        (f"{n}.mp4", "elevation 15, azimuth 0") for n in (0, 1)
    ]
    assert read_video(Location.of(tmp_path / "1.mp4"), 9).frames.shape == (2, 3, 32, 64)
    with pytest.raises(UserError, match=r"/0\.png does not exist"):
        tasks.sample(tiny.run.folder.uri, 3, spec | {"stills": str(tmp_path)}, str(tmp_path))

    for view in (0, 1):
        Image.new("RGB", (32, 32), "blue").save(tmp_path / f"blue_{view}.png")

    def gifs(**inputs):
        tasks.sample(tiny.run.folder.uri, 3, spec | inputs | {"stills": str(tmp_path), "format": "gif"}, str(tmp_path))
        return [(tmp_path / f"{number}.gif").read_bytes() for number in (0, 1)]

    cube, blue = gifs(name="cube"), gifs(name="blue")
    assert gifs(names=["cube", "blue"]) == [cube[0], blue[1]] and cube[1] != blue[1]
    assert read_video(Location.of(tmp_path / "1.gif"), 9).frames.shape == (2, 3, 32, 64)


def test_a_gif_keeps_equal_frames_and_their_colors():
    frames = torch.randint(0, 6, (3, 3, 4, 8), dtype=torch.uint8)[[0, 0, 1, 2]] * 50
    with Image.open(io.BytesIO(write_gif(frames, 10))) as gif:
        found = [(as_tensor(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]
    torch.testing.assert_close(found, [(frame, 100) for frame in frames])


def test_every_unusable_entry_is_named(tmp_path):
    entries, uri = few_multiview_clips(tmp_path, 4)
    entries[0]["data_path"].pop()
    entries[1]["angle"]["elv"], entries[2]["angle"]["azi_start"] = 90, "1,5"
    (tmp_path / "clips.json").write_text(json.dumps(entries))
    with pytest.raises(UserError, match=r'(?s)(?=.*has 1 views)(?=.*elevation "90")(?=.*azimuth "1,5")'):
        tasks.prepare(resolve(MULTIVIEW, [uri]).dump(), None, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.size=[36,32]"], "takes multiples of 8"),
        (["model.frames=8"], "fewer than model.frames = 8"),
        (["model.motion.heads=3"], "does not divide all of model.widths"),
        (["model.vae.time=2"], "merges frames"),
        (["model.text.type=clip", "model.text.pretrained=a/b"], 'is trained on "clip_padded"'),
        (["model.motion.spatial=false", "model.motion.view_code=learned"], "would do nothing"),
        (['sample.prompts=["a"]'], "need a first frame"),
    ],
)
def test_check_names_the_mistake(settings, message):
    assert message in check_error(MULTIVIEW, *settings)
