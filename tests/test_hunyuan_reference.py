"""The values that the original gives with every draw fixed, reached through our own objective, sampler and files."""

import pytest
import torch
from helpers import HUNYUAN, ROOT
from recorded import Recorded, close, fill_weights, filled, tensor
from safetensors.torch import load_file

from runner.manifest.kinds import ObjectiveSpec, SamplerSpec, ScheduleSpec
from runner.manifest.resolve import resolve
from runner.manifest.schema import Lora
from runner.manifest.sources import Buckets
from runner.parallel.sequence import SequenceGroup
from runner.recipes.hunyuan import flow
from runner.recipes.hunyuan.adapter_files import KOHYA_FILE, read_adapter, write_kohya
from runner.recipes.hunyuan.adapter_names import all_adapters
from runner.recipes.hunyuan.dataset import Clip
from runner.recipes.hunyuan.objective import ImageToVideo
from runner.recipes.hunyuan.sampler import Given, animate
from runner.storage import Location
from runner.train.draws import Draws, Slot
from runner.train.networks.adapters import is_adapter
from runner.train.networks.blueprint import Blueprint
from runner.train.precision import Formats
from runner.train.weights.sources import InMemory, Layered, Merged, read_whole
from runner.vision.attention import Prompt, Prompts
from runner.vision.codecs import Posterior
from runner.vision.prompts import kept_positions

RECORDED = Recorded("hunyuan_i2v_lora")
PROMPT = Prompt(torch.zeros(1, 1), torch.zeros(1))
DROPS = [(False, False), (False, True), (True, False), (True, True)]


class FixedDraws:
    def __init__(self, **values):
        self.values = values

    def uniform(self, name):
        return self.values.get(name, torch.ones(len(self.values["level"])))

    def normal(self, name, shapes):
        return list(self.values[name]) if name in self.values else list(map(torch.zeros, shapes))


def clips(latents, stills, prompts=None):
    prompts = prompts or dict.fromkeys(DROPS, PROMPT)
    return [Clip(x, Posterior(still, torch.ones(())), prompts) for x, still in zip(latents, stills, strict=True)]


@RECORDED.cases("noise_level")
def test_noise_level(case):
    objective = ImageToVideo(ObjectiveSpec.of("hunyuan_flow", shift=case["shift"], density=case["density"]), True)
    blank = torch.zeros(len(case["draw"]), 1, 1, 1, 1)
    inputs, _ = objective.prepare(clips(blank, blank), None, FixedDraws(level=torch.tensor(case["draw"])))
    close(inputs.level, case["sigma"], 1e-6)


@RECORDED.cases("objective")
def test_objective(case):
    spec, expected = ObjectiveSpec.of("hunyuan_flow"), case["expected"]
    assert (spec.shift, spec.guidance) == (case["shift"], case["embedded_guidance"])
    objective = ImageToVideo(spec, case["mode"] == "token_replace")
    batch = clips(tensor(case["clean"]), tensor(case["first_frame_latent"]))
    inputs, counts = objective.prepare(
        batch, None, FixedDraws(level=tensor(case["normal_draw"]), noise=tensor(case["noise"]))
    )

    def network(x, timestep, prompts, guidance, lengths=None):
        close(x, expected["model_input"], 1e-5)
        close(timestep, expected["model_timestep"], 1e-3)
        close(guidance, expected["model_guidance"], 0)
        return tensor(case["prediction"])

    close(inputs.noise - inputs.clean, expected["target_all_frames"], 1e-5)
    with torch.autocast("cpu", torch.bfloat16):
        total = objective.loss("flow", {"model": network}, inputs, {})["flow"].sum
    close(total / counts["flow"], expected["loss"], 1e-5)
    close(total, sum(expected["loss_per_sample"]["data"]), 1e-5)


def test_each_sample_drops_its_caption_and_its_picture_independently_and_draws_its_still():
    prompts = {drops: Prompt(torch.full((1, 1), float(n)), torch.zeros(1)) for n, drops in enumerate(DROPS)}
    blank, slot = torch.zeros(4000, 1, 2, 1, 1), Slot(0, 1, 0, range(4000))
    objective = ImageToVideo(ObjectiveSpec.of("hunyuan_flow", drop_image=0.3), True)
    inputs, _ = objective.prepare(clips(blank, blank[:, :, :1], prompts), slot, Draws(0, slot))
    shares = inputs.prompts.context.flatten().long().bincount() / 4000
    assert shares.tolist() == pytest.approx([0.63, 0.27, 0.07, 0.03], abs=0.02)
    assert float(inputs.still.std()) == pytest.approx(1, abs=0.05)


@RECORDED.cases("learning_rate")
def test_learning_rate(case):
    first = case["lr_min"] / case["lr"]
    schedule = ScheduleSpec.of(warmup="logarithmic", warmup_steps=case["warmup"], initial_factor=first)
    rates = [case["lr"] * schedule.factor(update - 1, 1000) for update in case["update"]]
    assert rates == pytest.approx(case["expected_lr"], rel=1e-9, abs=0)


@RECORDED.cases("sampler")
def test_sampler(case):
    spec = SamplerSpec.of("hunyuan_euler", steps=case["steps"], shift=case["shift"], stability=False)
    velocities, timesteps = iter(tensor(case["velocity_per_step"])), []

    def network(x, timestep, prompts, guidance, lengths=None):
        timesteps.append(float(timestep) / 1000)
        return next(velocities).view(1, 1, 4, 1, 1)

    given = Given(torch.zeros(1, 1, 1, 1), 4, PROMPT, None)
    end = animate(network, tensor(case["start"]).view(1, 1, 4, 1, 1), given, spec, replace=False)
    close(end.flatten(), case["expected"]["end"], 1e-5)
    close([*timesteps, 0], case["expected"]["sigmas"], 1e-5)
    close(flow.sampling_levels(case["steps"], case["shift"]), case["expected"]["sigmas"], 1e-5)


@RECORDED.cases("buckets")
def test_buckets(case):
    buckets = Buckets(base=case["base"])
    assert list(map(list, buckets.all_sizes())) == case["expected"]["buckets_wh"]
    assert [list(buckets.size_for(*size)) for size in case["source_wh"]] == case["expected"]["chosen_wh"]


@RECORDED.cases("text_selection")
def test_text_selection(case):
    expected = case["expected"]
    unmasked = expected["kept_positions"][: expected["mask_ones"]]
    assert kept_positions(103 + case["caption_tokens"] + 5, 256, case["image_stride"]) == unmasked


def test_network_and_kohya_file(tmp_path):
    section, expected = RECORDED["network"], RECORDED["network"]["expected"]
    sizes = ("heads=2", "head_size=16", "rotary=[4,6,6]", "single_blocks=1", "refiner_blocks=2", "text.width=16")
    model = resolve(HUNYUAN, (), [f"model.{size}" for size in (*sizes, "text.pooled_width=8")]).manifest.model
    config = model.config() | {"in_channels": 4, "out_channels": 4}
    assert config.items() >= section["config"].items()
    assert all_adapters(1, 1, 2) == expected["module_map"]
    assert all(model.adapter_of(layer) == name for name, layers in expected["module_map"].items() for layer in layers)

    from runner.recipes.hunyuan.transformer import Transformer

    network = fill_weights(Transformer(config), section)
    prompts = Prompts(tensor(section["context"]), tensor(section["mask"]).bool(), tensor(section["pooled"]))
    arguments = (tensor(section["latent"]), tensor(section["timestep"]), prompts, tensor(section["guidance"]))
    close(network(*arguments), expected["output_base"], section["tolerance"])

    shapes, lora = expected["kohya_shapes"], Lora(rank=2, alpha=8.0)
    kohya = {k: filled(k, shape, section["lora_scale"]) if shape else torch.tensor(2.0) for k, shape in shapes.items()}
    adapters = read_adapter(InMemory(kohya), model, lora)
    merged = Merged(Layered(adapters, InMemory(network.state_dict())), lora.scale)
    network.load_state_dict(read_whole(merged, merged.outlines))
    close(network(*arguments), expected["output_with_lora"], section["tolerance"])

    write_kohya(adapters, model, lora, Location.of(tmp_path))
    torch.testing.assert_close(
        load_file(tmp_path / KOHYA_FILE), {k: t.bfloat16() for k, t in kohya.items()}, rtol=0, atol=0
    )


def test_the_full_manifests_have_the_published_counts():
    manifest = resolve(ROOT / "manifests/full/hunyuan_i2v_lora.toml").manifest
    with torch.device("meta"):
        plan = Blueprint(manifest, "model", Formats("bf16", False, torch.device("cpu")), SequenceGroup())
    assert sum(outline.numel() for outline in plan.frozen.values()) == 12_821_012_544
    assert sum(outline.numel() for outline in plan.changing.values()) == 326_569_984
    assert all(map(is_adapter, plan.changing)) and sum(".lora_A" in key for key in plan.changing) == 325
    small = resolve(ROOT / "manifests/full/hunyuan_i2v_lora_24gb.toml").manifest
    assert small.model.config() == manifest.model.config()


def test_every_recorded_section_is_checked():
    sections = {"noise_level", "objective", "learning_rate", "sampler", "buckets", "text_selection", "network"}
    assert RECORDED.keys() == sections
