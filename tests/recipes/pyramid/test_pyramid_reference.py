"""Our objective, sampler and networks against values recorded from the original code, with fixed random draws."""

import itertools
from unittest import mock

import pytest
import torch
from helpers import PYRAMID, ROOT
from recorded import TIMESTEP_TOLERANCE, Recorded, close, fill_weights, filled, tensor

from runner.diffusion.attention import JointAttention, Prompt, Prompts
from runner.diffusion.encoders.vae import Posterior
from runner.manifest.resolve import resolve
from runner.models.meta_device import build_on_meta
from runner.models.random_init import build_network
from runner.plugin import Draws, MicroBatch, ObjectiveSpec, SamplerSpec, ScheduleSpec
from runner.recipes.pyramid.data import PyramidClip
from runner.recipes.pyramid.encoders.causal_vae import CausalVae
from runner.recipes.pyramid.model import SD3, Flux
from runner.recipes.pyramid.sampler import PyramidDenoiser
from runner.recipes.pyramid.stages import block_noise, build_stages, history, local_sigma, unit_slice
from runner.recipes.pyramid.tokens import positions
from runner.train.optimizer import group_members

RECORDED, NETWORKS = Recorded("pyramid_flow"), Recorded("pyramid_flow_networks")
FULL = ROOT / "manifests/full/pyramid_flow.toml"
PUBLISHED = resolve(FULL).manifest

# Constants of the original code that no recorded case lists. `training_step` and `generation` use the first two.
STAGES = {"boundaries": [0, 1 / 3, 2 / 3, 1], "shares": [1, 2, 1], "shift": 1, "gamma": 1 / 3}
NOISE_SCALE = 3.5
CORRUPTION = 1 / 3
WARMUP_START_LR = 1e-6


def objective_of(latent_frames, *settings):
    """Build the published objective. The recorded cases assume its latent normalization."""
    frames = PUBLISHED.model.vae.geometry[2] * (latent_frames - 1) + 1
    manifest = resolve(FULL, [f"model.pixel_frames={frames}", *settings]).manifest
    return manifest.objective.build(manifest)


def flux():
    return fill_weights(Flux(RECORDED["network"]["config"], causal=True), RECORDED["network"])


def test_the_published_objective_is_the_recorded_one():
    for spec in (PUBLISHED.objective, ObjectiveSpec.of("pyramid_flow", temporal={})):
        assert {key: getattr(spec, key) for key in STAGES} == STAGES
        assert (spec.temporal.corruption, spec.temporal.unit_frames) == (CORRUPTION, 1)


@RECORDED.cases("stages")
def test_stages(case):
    spec = ObjectiveSpec.of("pyramid_flow", shift=case["shift"], boundaries=case["stage_range"], gamma=case["gamma"])
    index, found, atol = torch.tensor(case["train_index"]), build_stages(spec), case["tolerance"]
    for k, (stage, expected) in enumerate(zip(found, case["expected"], strict=True)):
        sigmas = [found[k - 1].end_sigma if k else 1, stage.start_sigma, stage.end_sigma]
        close(sigmas, [expected[f"{key}_sigma"] for key in ("raw_start", "start", "end")], atol)
        close(stage.timestep(index), expected["train_timestep"], TIMESTEP_TOLERANCE)
        close(local_sigma(index), expected["train_ratio"], atol)
        timesteps, ratios = stage.sampling_schedule(case["sample_steps"])
        close(timesteps, expected["sample_timesteps"], TIMESTEP_TOLERANCE)
        close(ratios, expected["sample_ratios"], atol)
        if k:
            close([stage.alpha, stage.beta], [expected["jump_alpha"], expected["jump_beta"]], atol)


@RECORDED.cases("unit_schedule")
@pytest.mark.parametrize("rounds", [1, 2])
def test_unit_schedule(case, rounds):
    """Check the network's inputs. A rank of the original is a copy of our batch, and an iteration is a round."""
    group, size, rows = case["sync_group"], case["frames_per_unit"], PUBLISHED.train.micro_batch
    settings = (f"data.repeat={group}", f"train.global_batch={rows * rounds * group}")
    settings += (f"objective.temporal.rounds={rounds}", f"objective.temporal.unit_frames={size}")
    objective = objective_of(case["max_frames"], *settings)

    def frames(units):
        return 1 + (units - 1) * size

    grid = (PUBLISHED.objective.latent_multiple,) * 2
    prompt = Prompt(torch.zeros(1, 1), torch.zeros(1))
    dummy = PyramidClip(
        Posterior(torch.zeros(1, frames(case["units_in_clip"]), *grid), torch.zeros(())), grid, prompt, prompt
    )
    assert len(case["expected"]) == group
    for rank, iterations in enumerate(case["expected"]):
        for iteration, expected in enumerate(iterations):
            first = rows * (rank * rounds + iteration % rounds)
            micro_batch = MicroBatch(iteration // rounds, len(iterations), 0, range(first, first + rows))
            stage_batches, _ = objective.prepare([dummy] * rows, micro_batch, Draws(0, micro_batch))
            assert [sum(clip.shape[2] for clip in stage_batch.clips) for stage_batch in stage_batches] == list(
                map(frames, expected)
            )


@RECORDED.cases("training_step")
def test_training_step(case):
    size, atol = case["frames_per_unit"], case["tolerance"]
    temporal = f"objective.temporal.unit_frames={size}" if case["autoregressive"] else "unset=objective.temporal"
    # The case gives the units, so the longest clip and the sync group need only be valid.
    objective = objective_of(1 + size, "data.repeat=1", temporal)
    objective.units_to_train = lambda micro_batch: case["units_per_stage"]
    latents, noise, context, pooled, mask = (
        tensor(case[k]) for k in ("raw_latent", "noise", "context", "pooled", "mask")
    )
    prompts = [Prompt(*pair) for pair in zip(map(torch.Tensor.__getitem__, context, mask.bool()), pooled, strict=True)]
    batch = [
        PyramidClip(Posterior(x, torch.zeros(())), x.shape[2:], p, None) for x, p in zip(latents, prompts, strict=True)
    ]
    expected = case["expected"]["samples"]

    def normal_for(name, number, shape):
        if name != "noise":
            return filled("history", shape, NOISE_SCALE)
        units = case["units_per_stage"]
        return noise[number, :, unit_slice(units[expected[number]["stage"]], size)] if units else noise[number]

    uniforms = {"time": case["timestep_draw"], "corruption": case["corruption_draw"], "text dropout": [1] * len(batch)}
    draws = mock.Mock(uniform=lambda name: torch.tensor(uniforms[name]), normal_for=normal_for)
    stage_batches, counts = objective.prepare(batch, MicroBatch(0, 1, 0, range(len(batch))), draws)
    network = flux()
    for stage, stage_batch in enumerate(stage_batches):
        own, predictions = [s for s in expected if s["stage"] == stage], network(*stage_batch[:3])
        close(stage_batch.timestep, [sample["timestep"] for sample in own], TIMESTEP_TOLERANCE)
        for number, sample in enumerate(own):
            close(stage_batch.target[number], sample["target"], atol)
            close(predictions[number], sample["prediction"], atol)
            for clip, wanted in zip(stage_batch.clips, sample["clips"], strict=True):
                close(clip[number], wanted, atol)
    total = objective.loss("flow", {"model": network}, stage_batches, {})["flow"].sum
    close(total / counts["flow"], case["expected"]["loss"], atol)


@RECORDED.cases("positions")
def test_positions(case):
    position_ids = positions([torch.zeros(1, 1, *shape) for shape in case["clip_shapes_thw"]])
    close(position_ids, case["expected"]["position_ids"], case["tolerance"])
    if text := case["text_mask"]:
        tokens = (torch.zeros(1, len(text), 1), torch.tensor([text]).bool(), torch.zeros(1, len(position_ids), 1))
        rows = (
            JointAttention().split(*tokens, (position_ids, position_ids), position_ids[:, 0]).mask[0, 0].int().tolist()
        )
        for row, wanted, counts in zip(
            rows, case["expected"]["attention_rows"], [*text, *[1] * len(position_ids)], strict=True
        ):
            assert not counts or "".join(map(str, row)) == wanted


@RECORDED.cases("generation")
def test_generation(case):
    steps = {"steps": case["first_unit_steps"], "later_steps": case["later_unit_steps"]}
    guidance = {"guidance": case["first_unit_guidance"], "later_guidance": case["later_unit_guidance"]}

    def prompt(side):
        (context,), (pooled,) = tensor(case[f"{side}context"]), tensor(case[f"{side}pooled"])
        return Prompt(context[torch.tensor(case[f"{side}mask"]).bool()], pooled)

    prompts = Prompts.of([prompt("negative_"), prompt("")])
    objective = ObjectiveSpec.of("pyramid_flow", temporal={"unit_frames": case["frames_per_unit"]})
    specs = (SamplerSpec.of("pyramid_staged", **steps, **guidance), objective)
    denoiser = PyramidDenoiser(flux(), prompts, *specs, lambda shape, *_: filled("block", shape, NOISE_SCALE))
    close(denoiser.denoise(tensor(case["noise"])), case["expected"], case["tolerance"])


@RECORDED.cases("learning_rate")
def test_learning_rate(case):
    shared = {"warmup": "inclusive", "warmup_steps": case["warmup"]}
    schedules = {
        "constant_with_warmup": ScheduleSpec.of(initial_factor=WARMUP_START_LR / case["lr"], **shared),
        "cosine": ScheduleSpec.of("cosine", final_factor=case["min_lr"] / case["lr"], **shared),
    }
    for name, expected in case["expected"].items():
        rates = [case["lr"] * schedules[name].factor(done, case["total"]) for done in range(case["total"])]
        assert rates == pytest.approx(expected, rel=case["tolerance"], abs=0)


@NETWORKS.cases("vae")
@torch.no_grad()
def test_vae(case):
    section = NETWORKS["vae"]
    # Our VAE takes both sizes from the first key.
    assert section["config"]["encoder_out_channels"] == section["config"]["decoder_in_channels"]
    vae = fill_weights(CausalVae(section["config"]), section, gains=True)
    assert (len(vae.state_dict()), sum(p.numel() for p in vae.parameters())) == (
        section["entries"],
        section["parameters"],
    )
    close(
        getattr(vae, case["op"])(tensor(case["input"]), case["window"], case["tile"]),
        case["expected"],
        case["tolerance"],
    )


@NETWORKS.cases("mmdit")
def test_mmdit(case):
    section = NETWORKS["mmdit"]

    def scale(key):
        return case.get("qk_scale") if key.split(".")[-2] in ("to_q", "to_k", "add_q_proj", "add_k_proj") else None

    network = SD3(section["config"], causal=case["causal"])
    fill_weights(network, section, gains=True, name=lambda key: key.replace("norm_added", "norm_add"), scale=scale)
    assert len(network.state_dict()) == section["entries"]
    assert sum(parameter.numel() for parameter in network.parameters()) == section["parameters"]
    close(network.pos_embed.pos_embed, section["position_table"], case["tolerance"])
    prompts = Prompts(tensor(case["context"]), torch.tensor(case["mask"]).bool(), tensor(case["pooled"]))
    close(
        network(list(map(tensor, case["clips"])), torch.tensor(case["timestep"]), prompts),
        case["expected"],
        case["tolerance"],
    )


def test_every_recorded_section_is_checked():
    sections = {"stages", "unit_schedule", "network", "training_step", "positions", "generation", "learning_rate"}
    assert (RECORDED.keys(), NETWORKS.keys()) == (sections, {"vae", "mmdit"})


@pytest.mark.parametrize("gamma", [1 / 3, 0.2])
def test_block_noise_has_the_stated_covariance(gamma):
    noise = block_noise(torch.randn(100_000, 2, 2, generator=torch.Generator().manual_seed(0)), gamma)
    torch.testing.assert_close(noise.flatten(1).T.cov(), (1 + gamma) * torch.eye(4) - gamma, atol=0.02, rtol=0)


def test_history_with_longer_units_holds_every_earlier_frame_once():
    x = torch.arange(9.0).view(9, 1, 1).expand(9, 8, 8)
    shapes = [tuple(clip.shape) for clip in history(x, 5, 2, 2, 3)]
    assert shapes == [(3, 2, 2), (2, 4, 4), (2, 8, 8)]
    for unit, stage in itertools.product(range(1, 6), range(3)):
        frames = [frame for clip in history(x, unit, 2, stage, 3) for frame in clip[:, 0, 0].tolist()]
        assert frames == list(range(unit_slice(unit, 2).start))


def test_a_newly_initialized_network_predicts_zero():
    network = build_network(resolve(PYRAMID).manifest, "model")
    prompts = Prompts.of([Prompt(torch.ones(2, 32), torch.ones(32))])
    assert not network([torch.ones(1, 12, 1, 4, 4)], torch.ones(1), prompts).any()


@pytest.mark.parametrize(("name", "count"), [("", 1.97e9), ("_image", 1.97e9), ("_sd3", 2_028_334_144)])
def test_the_full_manifests_have_the_published_counts_and_decay_no_vector(name, count):
    manifest = resolve(FULL.with_stem(f"pyramid_flow{name}")).manifest
    with torch.device("meta"):
        parameters = dict(build_on_meta(manifest, "model").named_parameters())
    total = sum(parameter.numel() for parameter in parameters.values())
    assert (total if isinstance(count, int) else round(total, -7)) == count
    undecayed = group_members("model", parameters, manifest.optimizer)["vectors"]
    assert undecayed == [key for key, parameter in parameters.items() if parameter.ndim == 1]


def test_the_vae_has_the_published_count():
    config = {"encoder_out_channels": 16, "decoder_in_channels": 16}
    for side, way, layers in (("encoder", "down", 2), ("decoder", "up", 3)):
        config |= {f"{side}_{axes}_{way}_sample": [True, True, True, False] for axes in ("spatial", "temporal")}
        config |= {f"{side}_norm_num_groups": 32}
        config |= {f"{side}_block_out_channels": [128, 256, 512, 512], f"{side}_layers_per_block": [layers] * 4}
    with torch.device("meta"):
        weights = CausalVae(config).state_dict()
    assert (len(weights), sum(values.numel() for values in weights.values())) == (260, 335_402_067)
