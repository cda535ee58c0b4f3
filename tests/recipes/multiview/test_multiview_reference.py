"""Animate3D's recorded values."""

from pathlib import Path

import pytest
import torch
from diffusers import DDIMScheduler
from diffusers.models.attention_processor import Attention
from helpers import MULTIVIEW, ROOT, meta_model
from recorded import Recorded, close, fill_with_sines, settings

from runner.hub.lora import matches
from runner.manifest.resolve import resolve
from runner.models.random_init import build_network
from runner.plugin import Draws, MicroBatch, SamplerSpec
from runner.recipes.multiview import diffusion, processors
from runner.recipes.multiview.config import Motion
from runner.recipes.multiview.data import blank_clip
from runner.recipes.multiview.model import Conditions
from runner.recipes.multiview.objective import Inputs

RECORDED = Recorded("multiview_video")
FULL = resolve(ROOT / "manifests/full/multiview_video.toml").manifest
PREDICTION = "epsilon"  # The format fixes it: no case states it.


def manifest_with(*keys):
    return resolve(MULTIVIEW, [f"model.{key}" for key in keys]).manifest


def model_of(given, **options):
    unet, motion, (_, channels, _, height, width) = given.unet, given.motion_adapter, given.sample.shape
    # Our motion modules have no sizes of their own but their heads.
    assert motion["block_out_channels"] == unet["block_out_channels"]
    assert all(motion[f"motion_{key}"] == unet[key] for key in ("layers_per_block", "norm_num_groups"))
    space = FULL.model.vae.geometry[1]
    sizes = {
        "widths": unet["block_out_channels"],
        "layers": unet["layers_per_block"],
        "heads": unet["attention_head_dim"],  # diffusers' misnomer
        "norm_groups": unet["norm_num_groups"],
        "views": given.N,
        "frames": given.F,
        "source_frames": given.F,
        "size": [space * width, space * height],
        "motion.heads": motion["motion_num_attention_heads"],
        "ip_adapter.tokens": given.image_tokens,
        "picture.width": given.image_embed_dim,
        "text.width": unet["cross_attention_dim"],
        "vae.channels": channels,
    }
    encoders = {"vae.type": "image", "vae.pretrained": "a/b", "picture.type": "clip", "picture.pretrained": "a/b"}
    return resolve(MULTIVIEW, settings("model", encoders | sizes | options)).manifest.model


def assert_is_our_schedule(config):
    """Ours has no settings, so a case that was recorded under another cannot be reproduced."""
    scheduler = DDIMScheduler(**config)
    torch.testing.assert_close(diffusion.SIGNAL, scheduler.alphas_cumprod)
    assert [scheduler.config.steps_offset] == diffusion.sampling_timesteps(1) and not scheduler.config.clip_sample


def test_every_recorded_case_is_checked():
    assert all(f'"{name}"' in Path(__file__).read_text() for name in RECORDED)


@pytest.mark.parametrize("name", ["camera_0", "camera_1", "camera_2"])
def test_cameras(name):
    given, expected, atol = RECORDED.case(name)
    close(diffusion.cameras(given.num_views, given.elevation, given.azimuth_start), expected["cameras"], atol)
    assert len(diffusion.cameras(4, 15, 152.2)) == 4


def test_the_schedule():
    given, expected, atol = RECORDED.case("alpha_bar")
    assert_is_our_schedule(given.scheduler)
    close(diffusion.SIGNAL[given.timesteps], expected["alpha_bar"], atol)


def test_noising_and_loss():
    given, expected, atol = RECORDED.case("noising_and_loss")
    assert_is_our_schedule(given.scheduler)
    batch, views = given.latents.shape[:2]

    def network(clips, timesteps, _):
        close(clips.flatten(0, 1), expected["model_input"], atol)
        assert timesteps.repeat_interleave(views).tolist() == expected["model_timesteps"]
        return given.prediction.view_as(clips)

    assert FULL.model.prediction == PREDICTION
    inputs = Inputs(given.latents, given.noise, torch.tensor(given.timesteps), diffusion.SIGNAL[given.timesteps], None)
    (term,) = FULL.objective.build(FULL).loss("denoising", {"model": network}, inputs, {}).values()
    close(term.sum / batch, expected["loss"], atol)


def test_regrouping_and_the_grid_code():
    given, expected, atol = RECORDED.case("regroup_multiview")
    ids = torch.arange(given.B * given.N * given.F * given.L).view(-1, given.L, 1)
    close(processors.views_together(ids, given.N, given.F)[..., 0], expected["ids"], atol)
    given, expected, atol = RECORDED.case("regroup_motion_spatial")
    cells = given.N * given.h * given.w
    close(processors.swap(torch.arange(given.B * cells * given.F).view(-1, given.F), cells), expected["ids"], atol)
    given, expected, atol = RECORDED.case("position_2d")
    close(processors.grid_code(given.h, given.w, given.channels).T.unflatten(1, (given.h, -1)), expected["code"], atol)


@pytest.mark.parametrize(
    "name", ["multiview_first_frame_attention", "motion_attention", "motion_attention_three_branches"]
)
def test_attention(name):
    given, expected, atol = RECORDED.case(name)
    inner, width = given.weights["to_q.weight"].shape
    if name.startswith("motion"):
        assert given.x.shape == (given.B * given.N * given.h * given.w, given.F, width)
        codes = {"grid_code": given.spatial_code or "none", "view_code": given.view_code or "none"}
        spec = Motion(**codes, first_frame=given.first_frame_branch, blend=given.blend)
        processor = processors.MotionAttention(spec, width, given.N, given.F, (given.h, given.w))
    else:
        assert len(given.x) == given.B * given.N * given.F
        processor = processors.MultiViewAttention(width, given.N, given.F, first_frame=True)
    layer = Attention(width, heads=given.heads, dim_head=inner // given.heads, processor=processor)
    layer.load_state_dict(given.weights)
    close(layer(given.x), expected["y"], atol)


@pytest.mark.parametrize(("time_zero", "key"), [(False, "prediction"), (True, "prediction_first_frame_time_zero")])
def test_the_whole_denoiser(time_zero, key):
    given, expected, atol = RECORDED.case("tiny_unet")
    network = fill_with_sines(model_of(given, first_frame_time_zero=time_zero).build(), given.a)
    for way in ("down", "up"):
        levels = [type(level).__name__.replace("Motion", "2D") for level in getattr(network, f"{way}_blocks")]
        assert levels == given.unet[f"{way}_block_types"]
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    trained = sum(size for name, size in sizes.items() if matches(name, FULL.train.only))
    assert (len(sizes), sum(sizes.values())) == (expected["parameter_tensors"], expected["parameters"])
    assert trained == expected["trainable_parameters"]
    (timestep,) = set(given.timesteps)  # A clip's views share it.
    conditions = Conditions(given.text_states, given.image_embeds[None], given.cameras[None])
    close(network(given.sample[None], torch.tensor([timestep]), conditions)[0], expected[key], atol)


def test_a_sampler_step():
    given, expected, atol = RECORDED.case("sampler_step")
    assert_is_our_schedule(given.scheduler)
    timesteps = diffusion.sampling_timesteps(given.steps)
    assert timesteps == expected["timesteps"]
    guided = (given.eps_uncond + given.guidance * (given.eps_cond - given.eps_uncond))[:, :, 1:]
    for number, after in zip(given.step_indices, expected["next_latents"], strict=True):
        later = diffusion.ddim_step(given.latents[:, :, 1:], guided, timesteps[number], given.steps, PREDICTION)
        close(diffusion.after_first(given.latents, later), after, atol)


@pytest.mark.parametrize(("prediction", "theirs"), [("epsilon", "epsilon"), ("v", "v_prediction")])
def test_guided_sampling_with_free_init_and_the_target_are_those_of_diffusers(prediction, theirs):
    from diffusers.pipelines.free_init_utils import FreeInitMixin

    from runner.recipes.multiview.sampler import animate

    scheduler = DDIMScheduler(**RECORDED["alpha_bar"]["inputs"]["scheduler"], prediction_type=theirs)
    scheduler.set_timesteps(4)
    torch.manual_seed(0)
    first, noises, text = torch.randn(2, 3, 1, 4, 6), torch.randn(2, 2, 3, 5, 4, 6), torch.tensor([0.2, -0.1])

    def network(clips, timesteps, given):
        return 0.9 * clips + (given.text * timesteps / 1000).view(-1, 1, 1, 1, 1, 1) * clips[:, :, :, :1]

    x, mixin = noises[0], FreeInitMixin()
    for again in (False, True):
        if again:
            low_pass = mixin._get_free_init_freq_filter(x.shape, "cpu", "butterworth", 4, 0.25, 0.25)
            x = mixin._apply_freq_filter(scheduler.add_noise(x, noises[0], torch.tensor(999)), noises[1], low_pass)
        for t in scheduler.timesteps:
            told, untold = (0.9 * x + strength * t / 1000 * first for strength in text)
            x = scheduler.step(untold + 3 * (told - untold), t, x).prev_sample
    spec = SamplerSpec.of("multiview_ddim", steps=4, guidance=3.0, passes=2)
    ours = animate(network, first, Conditions(text, None, None), noises.__getitem__, spec, prediction)
    torch.testing.assert_close(ours, torch.cat([first, x], 2), atol=1e-3, rtol=1e-4)
    velocity = scheduler.get_velocity(*noises, torch.tensor(300))
    torch.testing.assert_close(diffusion.target(*noises, diffusion.SIGNAL[300], "v"), velocity)


def test_a_clip_takes_evenly_spaced_frames_from_one_start_with_that_start_s_pictures():
    manifest = manifest_with("source_frames=14")
    clip, micro_batch = blank_clip(manifest.model), MicroBatch(0, 1, 0, range(60))
    numbered = clip._replace(
        mean=clip.mean + torch.arange(12)[:, None, None], pictures=clip.pictures + torch.arange(3)[:, None]
    )
    inputs = manifest.objective.build(manifest).prepare([numbered] * 60, micro_batch, Draws(0, micro_batch)).inputs
    starts = inputs.given.pictures[:, 0, 0]
    assert set(starts.tolist()) == {0, 1, 2}
    assert (inputs.latents == starts.view(-1, 1, 1, 1, 1, 1) + 3 * torch.arange(4)[:, None, None]).all()


@pytest.mark.parametrize(
    "options",
    [
        ("motion.grid_code=learned", "motion.view_code=learned", "motion.first_frame=true"),
        ("motion.grid_code=none",),
        ("motion.spatial=false", "motion.first_frame=true"),
    ],
)
@torch.no_grad()
def test_without_a_blender_a_fresh_network_of_any_shape_equals_one_without_further_branches(options):
    shape = ("size=[48,16]", "views=3", "motion.blend=false")
    network = build_network(manifest_with(*shape, *options), "model")
    plain = manifest_with(*shape, "motion.spatial=false", "first_frame_attention=false").model.build()
    assert not plain.load_state_dict(network.state_dict(), strict=False).missing_keys
    clips, given = torch.randn(2, 3, 12, 4, 4, 12), Conditions(*map(torch.randn, ((2, 8, 32), (2, 3, 12), (2, 3, 16))))
    torch.testing.assert_close(*(each(clips, torch.tensor([5, 900]), given) for each in (network, plain)))

    fill_with_sines(network, 0.37)
    alone = network(clips[1:], torch.tensor([900]), Conditions(*(part[1:] for part in given)))
    torch.testing.assert_close(network(clips, torch.tensor([5, 900]), given)[1:], alone, atol=1e-3, rtol=0)


def test_the_full_manifest_has_the_published_counts():
    plan = meta_model(FULL)
    trained, frozen = (sum(meta.numel() for meta in part.values()) for part in (plan.changing, plan.frozen))
    assert (trained, trained + frozen, len(plan.frozen)) == (642_699_562, 1_526_201_582, 726)
