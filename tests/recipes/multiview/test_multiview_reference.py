"""Our cameras, loss, attention and sampler against values recorded from Animate3D."""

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
from runner.recipes.multiview.data import dummy_clip
from runner.recipes.multiview.model import Conditions
from runner.recipes.multiview.objective import MultiViewInputs

RECORDED = Recorded("multiview_video")
FULL = resolve(ROOT / "manifests/full/multiview_video.toml").manifest
PREDICTION = "epsilon"  # The original code's setting, which the recorded cases do not list.


def manifest_with(*keys):
    return resolve(MULTIVIEW, [f"model.{key}" for key in keys]).manifest


def model_of(case, **options):
    unet, motion, (_, channels, _, height, width) = case.unet, case.motion_adapter, case.sample.shape
    # Apart from their heads, our motion modules take their sizes from the UNet.
    assert motion["block_out_channels"] == unet["block_out_channels"]
    assert all(motion[f"motion_{key}"] == unet[key] for key in ("layers_per_block", "norm_num_groups"))
    space = FULL.model.vae.geometry[1]
    sizes = {
        "widths": unet["block_out_channels"],
        "layers": unet["layers_per_block"],
        "heads": unet["attention_head_dim"],  # Despite its name, diffusers uses this as the number of heads.
        "norm_groups": unet["norm_num_groups"],
        "views": case.N,
        "frames": case.F,
        "source_frames": case.F,
        "size": [space * width, space * height],
        "motion.heads": motion["motion_num_attention_heads"],
        "ip_adapter.tokens": case.image_tokens,
        "picture.width": case.image_embed_dim,
        "text.width": unet["cross_attention_dim"],
        "vae.channels": channels,
    }
    encoders = {"vae.type": "image", "vae.pretrained": "a/b", "picture.type": "clip", "picture.pretrained": "a/b"}
    return resolve(MULTIVIEW, settings("model", encoders | sizes | options)).manifest.model


def assert_is_our_schedule(config):
    """Check that a case was recorded with our noise schedule, which has no settings."""
    scheduler = DDIMScheduler(**config)
    torch.testing.assert_close(diffusion.ALPHA_BAR, scheduler.alphas_cumprod)
    assert [scheduler.config.steps_offset] == diffusion.sampling_timesteps(1) and not scheduler.config.clip_sample


def test_every_recorded_case_is_checked():
    assert all(f'"{name}"' in Path(__file__).read_text() for name in RECORDED)


@pytest.mark.parametrize("name", ["camera_0", "camera_1", "camera_2"])
def test_cameras(name):
    case, expected, atol = RECORDED.case(name)
    close(diffusion.cameras(case.num_views, case.elevation, case.azimuth_start), expected["cameras"], atol)
    # Stepping through the azimuths in floats would give a fifth camera here.
    assert len(diffusion.cameras(4, 15, 152.2)) == 4


def test_the_schedule():
    case, expected, atol = RECORDED.case("alpha_bar")
    assert_is_our_schedule(case.scheduler)
    close(diffusion.ALPHA_BAR[case.timesteps], expected["alpha_bar"], atol)


def test_noising_and_loss():
    case, expected, atol = RECORDED.case("noising_and_loss")
    assert_is_our_schedule(case.scheduler)
    batch, views = case.latents.shape[:2]

    def network(clips, timesteps, _):
        close(clips.flatten(0, 1), expected["model_input"], atol)
        assert timesteps.repeat_interleave(views).tolist() == expected["model_timesteps"]
        return case.prediction.view_as(clips)

    assert FULL.model.prediction == PREDICTION
    inputs = MultiViewInputs(
        case.latents, case.noise, torch.tensor(case.timesteps), diffusion.ALPHA_BAR[case.timesteps], None
    )
    (term,) = FULL.objective.build(FULL).loss("denoising", {"model": network}, inputs, {}).values()
    close(term.sum / batch, expected["loss"], atol)


def test_regrouping_and_the_grid_code():
    case, expected, atol = RECORDED.case("regroup_multiview")
    ids = torch.arange(case.B * case.N * case.F * case.L).view(-1, case.L, 1)
    close(processors.concatenate_views(ids, case.N, case.F)[..., 0], expected["ids"], atol)
    case, expected, atol = RECORDED.case("regroup_motion_spatial")
    cells = case.N * case.h * case.w
    close(
        processors.swap_batch_dimension(torch.arange(case.B * cells * case.F).view(-1, case.F), cells),
        expected["ids"],
        atol,
    )
    case, expected, atol = RECORDED.case("position_2d")
    close(processors.sinusoidal_2d(case.h, case.w, case.channels).T.unflatten(1, (case.h, -1)), expected["code"], atol)


@pytest.mark.parametrize(
    "name", ["multiview_first_frame_attention", "motion_attention", "motion_attention_three_branches"]
)
def test_attention(name):
    case, expected, atol = RECORDED.case(name)
    inner, width = case.weights["to_q.weight"].shape
    if name.startswith("motion"):
        assert case.x.shape == (case.B * case.N * case.h * case.w, case.F, width)
        codes = {"grid_code": case.spatial_code or "none", "view_code": case.view_code or "none"}
        spec = Motion(**codes, first_frame=case.first_frame_branch, blend=case.blend)
        processor = processors.MotionAttention(spec, width, case.N, case.F, (case.h, case.w))
    else:
        assert len(case.x) == case.B * case.N * case.F
        processor = processors.MultiViewAttention(width, case.N, case.F, first_frame=True)
    layer = Attention(width, heads=case.heads, dim_head=inner // case.heads, processor=processor)
    layer.load_state_dict(case.weights)
    close(layer(case.x), expected["y"], atol)


@pytest.mark.parametrize(("time_zero", "key"), [(False, "prediction"), (True, "prediction_first_frame_time_zero")])
def test_the_whole_denoiser(time_zero, key):
    case, expected, atol = RECORDED.case("tiny_unet")
    network = fill_with_sines(model_of(case, first_frame_time_zero=time_zero).build(), case.a)
    for way in ("down", "up"):
        levels = [type(level).__name__.replace("Motion", "2D") for level in getattr(network, f"{way}_blocks")]
        assert levels == case.unet[f"{way}_block_types"]
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    trained = sum(size for name, size in sizes.items() if matches(name, FULL.train.only))
    assert (len(sizes), sum(sizes.values())) == (expected["parameter_tensors"], expected["parameters"])
    assert trained == expected["trainable_parameters"]
    (timestep,) = set(case.timesteps)  # A clip's views share it.
    conditions = Conditions(case.text_states, case.image_embeds[None], case.cameras[None])
    close(network(case.sample[None], torch.tensor([timestep]), conditions)[0], expected[key], atol)


def test_a_sampler_step():
    case, expected, atol = RECORDED.case("sampler_step")
    assert_is_our_schedule(case.scheduler)
    timesteps = diffusion.sampling_timesteps(case.steps)
    assert timesteps == expected["timesteps"]
    guided = (case.eps_uncond + case.guidance * (case.eps_cond - case.eps_uncond))[:, :, 1:]
    for number, after in zip(case.step_indices, expected["next_latents"], strict=True):
        later = diffusion.ddim_step(case.latents[:, :, 1:], guided, timesteps[number], case.steps, PREDICTION)
        close(diffusion.prepend_first_frame(case.latents, later), after, atol)


@pytest.mark.parametrize(("prediction", "theirs"), [("epsilon", "epsilon"), ("v", "v_prediction")])
def test_guided_sampling_with_free_init_and_the_target_are_those_of_diffusers(prediction, theirs):
    from diffusers.pipelines.free_init_utils import FreeInitMixin

    from runner.recipes.multiview.sampler import denoise

    scheduler = DDIMScheduler(**RECORDED["alpha_bar"]["inputs"]["scheduler"], prediction_type=theirs)
    scheduler.set_timesteps(4)
    torch.manual_seed(0)
    first, noises, text = torch.randn(2, 3, 1, 4, 6), torch.randn(2, 2, 3, 5, 4, 6), torch.tensor([0.2, -0.1])

    def network(clips, timesteps, case):
        return 0.9 * clips + (case.text * timesteps / 1000).view(-1, 1, 1, 1, 1, 1) * clips[:, :, :, :1]

    x, mixin = noises[0], FreeInitMixin()
    for again in (False, True):
        if again:
            low_pass = mixin._get_free_init_freq_filter(x.shape, "cpu", "butterworth", 4, 0.25, 0.25)
            x = mixin._apply_freq_filter(scheduler.add_noise(x, noises[0], torch.tensor(999)), noises[1], low_pass)
        for t in scheduler.timesteps:
            conditional, unconditional = (0.9 * x + strength * t / 1000 * first for strength in text)
            x = scheduler.step(unconditional + 3 * (conditional - unconditional), t, x).prev_sample
    spec = SamplerSpec.of("multiview_ddim", steps=4, guidance=3.0, passes=2)
    ours = denoise(network, first, Conditions(text, None, None), noises.__getitem__, spec, prediction)
    torch.testing.assert_close(ours, torch.cat([first, x], 2), atol=1e-3, rtol=1e-4)
    velocity = scheduler.get_velocity(*noises, torch.tensor(300))
    torch.testing.assert_close(diffusion.target(*noises, diffusion.ALPHA_BAR[300], "v"), velocity)


def test_a_clip_takes_evenly_spaced_frames_from_one_start_with_that_starts_image_embeddings():
    manifest = manifest_with("source_frames=14")
    clip, micro_batch = dummy_clip(manifest.model), MicroBatch(0, 1, 0, range(60))
    numbered = clip._replace(
        mean=clip.mean + torch.arange(12)[:, None, None],
        image_embeddings=clip.image_embeddings + torch.arange(3)[:, None],
    )
    inputs = manifest.objective.build(manifest).prepare([numbered] * 60, micro_batch, Draws(0, micro_batch)).inputs
    starts = inputs.conditions.image_embeddings[:, 0, 0]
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
def test_without_a_blender_a_new_network_of_any_shape_equals_one_without_the_added_branches(options):
    shape = ("size=[48,16]", "views=3", "motion.blend=false")
    network = build_network(manifest_with(*shape, *options), "model")
    plain = manifest_with(*shape, "motion.spatial=false", "first_frame_attention=false").model.build()
    assert not plain.load_state_dict(network.state_dict(), strict=False).missing_keys
    clips, case = torch.randn(2, 3, 12, 4, 4, 12), Conditions(*map(torch.randn, ((2, 8, 32), (2, 3, 12), (2, 3, 16))))
    torch.testing.assert_close(*(each(clips, torch.tensor([5, 900]), case) for each in (network, plain)))

    fill_with_sines(network, 0.37)
    alone = network(clips[1:], torch.tensor([900]), Conditions(*(part[1:] for part in case)))
    torch.testing.assert_close(network(clips, torch.tensor([5, 900]), case)[1:], alone, atol=1e-3, rtol=0)


def test_the_full_manifest_has_the_published_counts():
    plan = meta_model(FULL)
    trained, frozen = (sum(meta.numel() for meta in part.values()) for part in (plan.changing, plan.frozen))
    assert (trained, trained + frozen, len(plan.frozen)) == (642_699_562, 1_526_201_582, 726)
