"""Our objective, sampler and adapter files against values recorded from the original code, with fixed random draws."""

from unittest import mock

import pytest
import torch
from helpers import HUNYUAN_BASE, ROOT, meta_model
from recorded import TIMESTEP_TOLERANCE, Recorded, close, fill_weights, filled, settings, tensor
from safetensors.torch import load_file

from runner.diffusion.attention import Prompt, Prompts
from runner.diffusion.encoders.vae import Posterior
from runner.diffusion.flow_matching import sigma_schedule
from runner.hub.lora import is_adapter
from runner.hub.weights import ChainedWeights, InMemoryWeights, MergedLora, read_tensors
from runner.manifest.resolve import resolve
from runner.plugin import Buckets, Draws, Lora, MicroBatch, ObjectiveSpec, SamplerSpec, ScheduleSpec
from runner.recipes.hunyuan.adapter_names import all_adapters
from runner.recipes.hunyuan.convert import KOHYA_FILE, write_kohya
from runner.recipes.hunyuan.data import HunyuanClip
from runner.recipes.hunyuan.encoders.text import kept_positions
from runner.recipes.hunyuan.objective import ImageToVideoObjective
from runner.recipes.hunyuan.sampler import HunyuanConditioning, denoise
from runner.storage import Location

RECORDED = Recorded("hunyuan_i2v_lora")
PROMPT = Prompt(torch.zeros(1, 1), torch.zeros(1))
DROPS = [(False, False), (False, True), (True, False), (True, True)]
ANY_STEP = MicroBatch(0, 1, 0, range(1))

# Constants of the original code that the recorded cases do not list.
TIME_SCALE = 1000
TEMPLATE_PREFIX, TEMPLATE_CLOSING, MAX_TOKENS = 103, 5, 256


class FixedDraws:
    def __init__(self, **values):
        self.values = values

    def uniform(self, name):
        return self.values.get(name, torch.ones(len(self.values["level"])))

    def normal(self, name, shapes):
        return list(self.values[name]) if name in self.values else list(map(torch.zeros, shapes))


def clips(latents, first_frames, prompts=None):
    prompts = prompts or dict.fromkeys(DROPS, PROMPT)
    return [
        HunyuanClip(x, Posterior(first_frame, torch.ones(())), prompts)
        for x, first_frame in zip(latents, first_frames, strict=True)
    ]


@RECORDED.cases("noise_level")
def test_noise_level(case):
    objective = ImageToVideoObjective(
        ObjectiveSpec.of("hunyuan_flow", shift=case["shift"], density=case["density"]), True
    )
    blank = torch.zeros(len(case["draw"]), 1, 1, 1, 1)
    inputs, _ = objective.prepare(clips(blank, blank), ANY_STEP, FixedDraws(level=torch.tensor(case["draw"])))
    close(inputs.sigma, case["sigma"], case["tolerance"])


@RECORDED.cases("objective")
def test_objective(case):
    spec = ObjectiveSpec.of("hunyuan_flow", shift=case["shift"], guidance=case["embedded_guidance"])
    objective = ImageToVideoObjective(spec, {"token_replace": True, "latent_concat": False}[case["mode"]])
    prediction, expected, atol = tensor(case["prediction"]), case["expected"], case["tolerance"]
    batch = clips(tensor(case["clean"]), tensor(case["first_frame_latent"]))
    inputs, counts = objective.prepare(
        batch, ANY_STEP, FixedDraws(level=tensor(case["normal_draw"]), noise=tensor(case["noise"]))
    )

    def network(x, timestep, prompts, guidance, lengths=None):
        close(x, expected["model_input"], atol)
        close(timestep, expected["model_timestep"], TIMESTEP_TOLERANCE)
        close(guidance, expected["model_guidance"], 0)
        return prediction

    close(inputs.noise - inputs.clean, expected["target_all_frames"], atol)
    with torch.autocast("cpu", torch.bfloat16):
        total = objective.loss("flow", {"model": network}, inputs, {})["flow"].sum
    close(total / counts["flow"], expected["loss"], atol)
    close(total, sum(expected["loss_per_sample"]["data"]), atol)
    for row, loss in enumerate(expected["loss_per_sample"]["data"]):
        alone = inputs._replace(
            **{key: getattr(inputs, key)[[row]] for key in ("clean", "noise", "first_frame", "sigma")}
        )
        networks = {"model": mock.Mock(return_value=prediction[[row]])}
        close(objective.loss("flow", networks, alone, {})["flow"].sum, loss, atol)


def test_the_defaults_are_the_published_settings():
    spec = ObjectiveSpec.of("hunyuan_flow")
    assert (spec.shift, spec.guidance) == (7, 6)
    for base in (64, 480):
        assert Buckets(base=base).all_sizes() == Buckets(base=base, stride=16).all_sizes()


def test_each_sample_drops_its_caption_and_its_image_independently_and_samples_its_first_frame():
    prompts = {drops: Prompt(torch.full((1, 1), float(n)), torch.zeros(1)) for n, drops in enumerate(DROPS)}
    blank, micro_batch = torch.zeros(4000, 1, 2, 1, 1), MicroBatch(0, 1, 0, range(4000))
    objective = ImageToVideoObjective(ObjectiveSpec.of("hunyuan_flow", drop_image=0.3), True)
    inputs, _ = objective.prepare(clips(blank, blank[:, :, :1], prompts), micro_batch, Draws(0, micro_batch))
    fractions = inputs.prompts.context.flatten().long().bincount() / 4000
    assert fractions.tolist() == pytest.approx([0.63, 0.27, 0.07, 0.03], abs=0.02)
    assert float(inputs.first_frame.std()) == pytest.approx(1, abs=0.05)


@RECORDED.cases("learning_rate")
def test_learning_rate(case):
    first = case["lr_min"] / case["lr"]
    schedule = ScheduleSpec.of(warmup="logarithmic", warmup_steps=case["warmup"], initial_factor=first)
    rates = [case["lr"] * schedule.factor(update - 1, max(case["update"])) for update in case["update"]]
    assert rates == pytest.approx(case["expected_lr"], rel=case["tolerance"], abs=0)


@RECORDED.cases("sampler")
def test_sampler(case):
    spec = SamplerSpec.of("hunyuan_euler", steps=case["steps"], shift=case["shift"], stability=False)
    start, velocities, timesteps = (
        tensor(case["start"]).view(1, 1, -1, 1, 1),
        iter(tensor(case["velocity_per_step"])),
        [],
    )

    def network(x, timestep, prompts, guidance, lengths=None):
        timesteps.append(float(timestep) / TIME_SCALE)
        return next(velocities).view_as(start)

    conditioning = HunyuanConditioning(torch.zeros(1, 1, 1, 1), start.shape[2], PROMPT, None)
    end = denoise(network, start, conditioning, spec, replace=False)
    close(end.flatten(), case["expected"]["end"], case["tolerance"])
    close([*timesteps, 0], case["expected"]["sigmas"], case["tolerance"])
    close(sigma_schedule(case["steps"], case["shift"]), case["expected"]["sigmas"], case["tolerance"])


@RECORDED.cases("buckets")
def test_buckets(case):
    buckets = Buckets(base=case["base"], stride=case["stride"])
    assert list(map(list, buckets.all_sizes())) == case["expected"]["buckets_wh"]
    assert [list(buckets.size_for(*size)) for size in case["source_wh"]] == case["expected"]["chosen_wh"]


@RECORDED.cases("text_selection")
def test_text_selection(case):
    expected = case["expected"]
    unmasked = expected["kept_positions"][: expected["mask_ones"]]
    tokens = TEMPLATE_PREFIX + case["caption_tokens"] + TEMPLATE_CLOSING
    assert kept_positions(tokens, MAX_TOKENS, case["image_stride"]) == unmasked


def test_network_and_kohya_file(tmp_path):
    section, expected = RECORDED["network"], RECORDED["network"]["expected"]
    names = {
        "heads": "num_attention_heads",
        "head_size": "attention_head_dim",
        "rotary": "rope_axes_dim",
        "blocks": "num_layers",
        "single_blocks": "num_single_layers",
        "refiner_blocks": "num_refiner_layers",
        "conditioning": "image_condition_type",
        "text.width": "text_embed_dim",
        "text.pooled_width": "pooled_projection_dim",
        "vae.channels": "out_channels",
    }
    sizes = settings("model", {ours: section["config"][theirs] for ours, theirs in names.items()})
    model = resolve(HUNYUAN_BASE, ["model.vae.type=hunyuan", "model.vae.pretrained=a/b", *sizes]).manifest.model
    config = model.config()
    assert config.items() >= section["config"].items()
    assert all_adapters(model.blocks, model.single_blocks, model.refiner_blocks) == expected["module_map"]
    assert all(model.adapter_of(layer) == name for name, layers in expected["module_map"].items() for layer in layers)

    from runner.recipes.hunyuan.model import Transformer

    network = fill_weights(Transformer(config), section)
    prompts = Prompts(tensor(section["context"]), tensor(section["mask"]).bool(), tensor(section["pooled"]))
    arguments = (tensor(section["latent"]), tensor(section["timestep"]), prompts, tensor(section["guidance"]))
    close(network(*arguments), expected["output_base"], section["tolerance"])

    # The file's alpha equals its rank. Ours differs to test the conversion, by a power of two for an exact round trip.
    shapes, alpha = expected["kohya_shapes"], torch.tensor(float(section["rank"]))
    lora = Lora(rank=section["rank"], alpha=4.0 * section["rank"])
    kohya = {k: filled(k, shape, section["lora_scale"]) if shape else alpha for k, shape in shapes.items()}
    imported = model.import_adapter(InMemoryWeights(kohya))
    factors = read_tensors(imported, imported.meta_tensors)
    adapters = InMemoryWeights({k: t / lora.scale if ".lora_B." in k else t for k, t in factors.items()})
    merged = MergedLora(ChainedWeights(adapters, InMemoryWeights(network.state_dict())), lora.scale)
    network.load_state_dict(read_tensors(merged, merged.meta_tensors))
    close(network(*arguments), expected["output_with_lora"], section["tolerance"])

    write_kohya(adapters, model, lora, Location.of(tmp_path))
    torch.testing.assert_close(
        load_file(tmp_path / KOHYA_FILE), {k: t.bfloat16() for k, t in kohya.items()}, rtol=0, atol=0
    )


def test_the_full_manifests_have_the_published_counts():
    manifest = resolve(ROOT / "manifests/full/hunyuan_i2v_lora.toml").manifest
    plan = meta_model(manifest)
    assert sum(meta.numel() for meta in plan.frozen.values()) == 12_821_012_544
    assert sum(meta.numel() for meta in plan.changing.values()) == 326_569_984
    assert all(map(is_adapter, plan.changing)) and sum(".lora_A" in key for key in plan.changing) == 325
    small = resolve(ROOT / "manifests/full/hunyuan_i2v_lora_24gb.toml").manifest
    assert small.model.config() == manifest.model.config()


def test_every_recorded_section_is_checked():
    sections = {"noise_level", "objective", "learning_rate", "sampler", "buckets", "text_selection", "network"}
    assert RECORDED.keys() == sections
