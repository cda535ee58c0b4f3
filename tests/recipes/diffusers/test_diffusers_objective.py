"""What a step of the diffusers recipe draws and weighs: timesteps, variants, masks, the prior and the experts."""

import json
import math
import shutil
from collections import Counter

import diffusers
import numpy as np
import pytest
import torch
from diffusers_runs import HEIGHT, WIDTH, manifest_for, photo, write_case, write_clip
from helpers import column, log_of, train
from PIL import Image
from pipelines import tiny_pipeline

from runner.diffusion.timesteps import DDPMProcess, SigmaDistribution, resolution_shift
from runner.errors import Exit, Unreadable
from runner.media.video import read_video
from runner.plugin import PRIOR_ROLE, Draws, MicroBatch, as_tensor
from runner.recipes.diffusers.captions import captions_of
from runner.recipes.diffusers.data import TrainingSample
from runner.recipes.diffusers.views import Cropper
from runner.storage import Location
from runner.train.memory.trace import trace

UNIFORM = (torch.arange(20_000) + 0.5) / 20_000


def objective_of(name, folder, *settings):
    manifest = manifest_for(name, folder, *settings)
    return manifest.objective.build(manifest), manifest.model.largest_sample(manifest.data)


def prepared(objective, samples, step=0, first=0, training=True):
    micro_batch = MicroBatch(step, 1000, first, range(first, first + len(samples)), training)
    return objective.prepare(samples, micro_batch, Draws(0, micro_batch))


def cropper_of(name, folder, *settings):
    manifest = manifest_for(name, folder, *settings)
    return Cropper(manifest.model, manifest.data.buckets, manifest.model.family())


@pytest.mark.parametrize("density", ["uniform", "logit_normal"])
def test_a_range_of_timesteps_is_the_shifted_distribution_with_the_rest_rejected(density):
    generator = torch.Generator().manual_seed(0)
    plain = (
        torch.rand(400_000, generator=generator)
        if density == "uniform"
        else (0.5 + 1.5 * torch.randn(400_000, generator=generator)).sigmoid()
    )
    shifted = 3 * plain / (1 + 2 * plain)
    kept, quantiles = shifted[(shifted > 0.2) & (shifted < 0.9)], torch.linspace(0, 1, 11)
    ours = SigmaDistribution(density, 3.0, 0.5, 1.5).sample(UNIFORM, 0.2, 0.9)
    torch.testing.assert_close(ours.quantile(quantiles), kept.quantile(quantiles), atol=3e-3, rtol=0)


def test_the_shift_by_resolution_is_fluxs(tmp_path):
    assert [resolution_shift({}, tokens) for tokens in (256, 4096)] == pytest.approx([math.exp(0.5), math.exp(1.15)])
    settings = ("objective.density=uniform", "data.buckets.sizes=[[1024,1024]]")
    (by_size, sample), (fixed, _) = (
        objective_of("sd3", tmp_path, *settings, f"objective.shift={shift}") for shift in ("resolution", math.exp(1.15))
    )
    torch.testing.assert_close(*(prepared(each, [sample] * 4).inputs.noised.time for each in (by_size, fixed)))


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_a_ddpms_scheduler_recovers_the_clean_sample_from_the_target(prediction):
    scheduler = diffusers.DDIMScheduler(beta_schedule="scaled_linear", prediction_type=prediction, clip_sample=False)
    scheduler.set_timesteps(10)
    clean, noise = torch.randn(2, 1, 3, 4, 4)
    x, time, target = DDPMProcess(scheduler.config)(clean, noise, torch.tensor([0.6005]))
    assert time.tolist() == [600]
    torch.testing.assert_close(scheduler.step(target, 600, x).pred_original_sample, clean)


def test_a_step_trains_one_expert_on_its_own_noise_levels_and_the_distribution_is_unchanged(tmp_path):
    objective, sample = objective_of("wan22", tmp_path, "objective={density='uniform', shift=3.0}")
    boundary, experts, sigmas = objective._boundary, Counter(), []
    for step in range(400):
        first, second = (prepared(objective, [sample], step, position).inputs for position in (0, 5))
        assert first.expert == second.expert == int(first.noised.time < boundary) == int(second.noised.time < boundary)
        experts[first.expert] += 1
        sigmas.append(float(first.noised.time))
    assert experts[1] / 400 == pytest.approx(boundary / (3 - 2 * boundary), abs=0.06)
    assert np.median(sigmas) == pytest.approx(0.75, abs=0.05)
    only_high, _ = objective_of("wan22", tmp_path, f"objective.timesteps=[{boundary}, 1.0]")
    assert {prepared(only_high, [sample], step).inputs.expert for step in range(20)} == {0}


def test_evaluation_gives_each_sample_to_the_expert_of_its_noise_level(tmp_path):
    objective, sample = objective_of("wan22", tmp_path)
    network, inputs = (
        manifest_for("wan22", tmp_path).model.build(),
        prepared(objective, [sample] * 2, training=False).inputs,
    )
    inputs = inputs._replace(noised=inputs.noised._replace(time=torch.tensor([0.99, 0.2])))
    expected = objective._errors(network.transformer, inputs)[0] + objective._errors(network.transformer_2, inputs)[1]
    torch.testing.assert_close(objective.loss("main", {"model": network}, inputs, {})["denoising"].sum, expected)


def test_variants_depend_on_the_step_and_position_alone_and_a_step_has_one_resolution(tmp_path):
    objective, _ = objective_of(
        "flux", tmp_path, "objective={timesteps=[0.0, 0.001], density='uniform'}", "model.augment.drop_caption=0.25"
    )
    views = [[{"latents": torch.full((3, side, side), 10.0 * flip)} for flip in range(2)] for side in (4, 8)]
    sample = TrainingSample(views, [{"p": torch.tensor([order])} for order in (1, 2, 3)], {"p": torch.zeros(1)}, [])

    def drawn(step, first, count):
        inputs = prepared(objective, [sample] * count, step, first).inputs
        pairs = zip(inputs.noised.x, inputs.conditioning[0]["p"], strict=True)
        return [(x.shape[-1], round(float(x.mean()) / 10), int(prompt)) for x, prompt in pairs]

    steps = [drawn(step, 0, 8) for step in range(50)]
    assert all(whole == drawn(step, 0, 3) + drawn(step, 3, 5) for step, whole in enumerate(steps))
    assert all(len({side for side, _, _ in whole}) == 1 for whole in steps)
    seen = Counter(variant for whole in steps for variant in whole)
    assert len(seen) == 2 * 2 * 4
    assert sum(count for (_, _, prompt), count in seen.items() if prompt == 0) / 400 == pytest.approx(0.25, abs=0.06)


def test_masks_weigh_the_error_and_prior_rows_have_a_term_of_their_own(tmp_path):
    objective, sample = objective_of(
        "ddpm", tmp_path, "objective={mask_floor=0.25, prior_weight=0.5}", "data.mix.class={uri='class', prior=true}"
    )
    mask = torch.ones(sample.views[0][0]["latents"].shape[1:])
    mask[:, 4:] = 0
    batch = [sample._replace(views=[[sample.views[0][0] | {"mask": mask}]]), sample, sample._replace(is_prior=True)]
    inputs, counts = prepared(objective, batch)
    terms = objective.loss("main", {"model": lambda x, time: (torch.zeros_like(x),)}, inputs, {})
    error = inputs.noised.target.square()
    masked = (error[0, :, :, :4].sum() + 0.25 * error[0, :, :, 4:].sum()) / error[0].numel()
    torch.testing.assert_close(terms["denoising"].sum, masked + error[1].mean())
    torch.testing.assert_close(terms["prior"].sum, error[2].mean())
    assert (counts["denoising"], counts["prior"], terms["prior"].weight) == (2, 1, 0.5)


def test_the_trigger_stays_first_when_tags_are_shuffled_and_prior_rows_lack_it(tmp_path):
    model = manifest_for("flux", tmp_path, "model.trigger=sks", "model.augment={tag_orders=16, keep_tags=1}").model
    captions = captions_of({"text": "a dog,red,  small, wet"}, model)
    assert captions[0] == "sks, a dog,red,  small, wet" and len(captions) > 4
    assert all(
        c.startswith("sks, a dog, ") and sorted(c.split(", ")[2:]) == ["red", "small", "wet"] for c in captions[1:]
    )
    rows = (
        {},
        {"text": "a [trigger] dog"},
        {"text": "an sks dog"},
        {"text": "desks"},
        {"text": "a dog", PRIOR_ROLE: "true"},
    )
    assert [captions_of(row, model) for row in rows] == [
        ["sks"],
        ["a sks dog"],
        ["an sks dog"],
        ["sks, desks"],
        ["a dog"],
    ]
    for row, message in (({}, r"data\.caption or model\.trigger"), ({"text": "[trigger]"}, "is not set")):
        with pytest.raises(Unreadable, match=message):
            captions_of(row, manifest_for("flux", tmp_path).model)


@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_an_image_has_each_resolution_and_flip_and_its_mask_follows(tmp_path, mode):
    cropper = cropper_of("sdxl", tmp_path, "data.buckets.sizes=[]", "model.augment={flip=true, resolutions=[64, 128]}")
    photo(0, 404, 100).save(tmp_path / "a.png")
    mask = Image.new(mode, (202, 50))
    mask.paste("white", (0, 0, 101, 50))
    mask.save(tmp_path / "mask.png")
    views, shape = cropper.crops({"media": Location.of(tmp_path / "a.png"), "mask": Location.of(tmp_path / "mask.png")})
    assert shape[:3] == (256, 64, 1) and [crops[0].frames.shape[2:] for crops in views] == [(32, 128), (64, 256)]
    for plain, flipped in views:
        half = plain.mask.shape[1] // 2
        assert torch.equal(plain.frames.flip(-1), flipped.frames) and torch.equal(plain.mask.flip(-1), flipped.mask)
        assert plain.mask[:, :half].min() == 255 and plain.mask[:, half:].max() == 0
    assert (views[1][0].original_size, views[1][0].offset) == ((404, 100), (1, 0))
    Image.new("L", (50, 50)).save(tmp_path / "mask.png")
    with pytest.raises(Unreadable, match="its mask has another shape"):
        cropper.crops({"media": Location.of(tmp_path / "a.png"), "mask": Location.of(tmp_path / "mask.png")})


def test_windows_reach_from_the_start_of_a_video_to_its_end(tmp_path):
    write_clip(tmp_path / "a.mp4", 15)
    file = Location.of(tmp_path / "a.mp4")
    frames = read_video(file, 99).frames
    (crops,), shape = cropper_of("wan", tmp_path, "model.augment.windows=3").crops({"media": file})
    assert [
        torch.equal(crop.frames, frames[start : start + 5]) for crop, start in zip(crops, (0, 5, 10), strict=True)
    ] == [True] * 3
    assert shape[:3] == (WIDTH, HEIGHT, 5) and not shape.truncated
    (crops,), shape = cropper_of("wan", tmp_path, "model.fps=4.0").crops({"media": file})
    assert shape.frames == 1 and shape.truncated and torch.equal(crops[0].frames, frames[:1])


def test_folders_of_photographs_masks_and_class_images_train_with_repeats(store, tmp_path):
    manifest, settings = write_case("flux", tmp_path, data=False)
    for folder in ("masks", "class"):
        (tmp_path / folder).mkdir()
    for number in range(2):
        photo(number, WIDTH, HEIGHT).save(tmp_path / f"data/{number}.jpg")
        photo(number + 2, WIDTH, HEIGHT).save(tmp_path / f"class/{number}.jpg")
        Image.new("L", (WIDTH, HEIGHT)).save(tmp_path / f"masks/{number}.png")
    settings += ["data.num_repeats=3", "train.steps=2", "train.global_batch=8", "unset=sample"]
    assert "has no caption" in log_of(train(store, manifest, *settings, expect=Exit.BAD_INPUT))
    settings += ["model.trigger=sks", f"data.mix.class={{uri='{tmp_path}/class', caption='a dog', prior=true}}"]
    run = train(
        store, manifest, *settings, f"data.beside.mask={{of='file_name', folder='{tmp_path}/masks', suffix='.png'}}"
    )
    assert "8 rows for training" in log_of(run)
    assert column(run, "loss/denoising") == [0, 0] and min(column(run, "loss/prior")) > 0
    previews = (run.samples / "first-batch/index.json").read_json()
    assert Counter(entry["prompt"] for entry in previews) == {"sks": 6, "a dog": 2}
    assert as_tensor(Image.open((run.samples / "first-batch/0.png").uri)).shape == (3, HEIGHT, WIDTH)


def test_a_training_step_does_not_gather_the_ema(tmp_path):
    manifest = manifest_for("ddpm", tmp_path, "ema.decay=0.9")
    assert [name for name, sizes in trace(manifest, "fp32").sizes.items() if sizes.called] == ["model"]


def test_a_gray_ddpm_does_not_share_a_colored_ones_latents(tmp_path):
    config = shutil.copytree(tiny_pipeline("ddpm"), tmp_path / "gray") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"in_channels": 1, "out_channels": 1}))
    manifests = [manifest_for("ddpm", tmp_path, *settings) for settings in ([], [f"model.pretrained={tmp_path}/gray"])]
    colored, gray = (each.model.data_module(each.data, {}, torch.device("cpu")) for each in manifests)
    assert colored.encoders["latents"].identity != gray.encoders["latents"].identity
