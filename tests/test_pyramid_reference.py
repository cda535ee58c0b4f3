"""The values that the original gives with every draw fixed, reached through our own objective, sampler and networks."""

import itertools
from unittest import mock

import pytest
import torch
from helpers import PYRAMID, ROOT
from recorded import Recorded, close, fill_weights, filled, tensor

from runner.manifest.kinds import ObjectiveSpec, SamplerSpec, ScheduleSpec
from runner.manifest.resolve import resolve
from runner.recipes.pyramid.dataset import Clip
from runner.recipes.pyramid.networks import SD3, Flux
from runner.recipes.pyramid.sampler import Ascent
from runner.recipes.pyramid.stages import block_noise, history, ratio, stages, unit_frames
from runner.recipes.pyramid.tokens import positions
from runner.train.draws import Draws, Slot
from runner.train.networks.skeleton import skeleton
from runner.train.optimizer import group_members
from runner.train.weights.fresh import build_network
from runner.vision.attention import JointAttention, Prompt, Prompts
from runner.vision.causal_vae import CausalVae
from runner.vision.codecs import Posterior

RECORDED, NETWORKS = Recorded("pyramid_flow"), Recorded("pyramid_flow_networks")
FULL = ROOT / "manifests/full/pyramid_flow.toml"


def objective_of(*settings):
    """The published one."""
    manifest = resolve(FULL, settings).manifest
    return manifest.objective.build(manifest)


def flux():
    return fill_weights(Flux(RECORDED["network"]["config"], causal=True), RECORDED["network"])


@RECORDED.cases("stages")
def test_stages(case):
    spec = ObjectiveSpec.of("pyramid_flow", shift=case["shift"], boundaries=case["stage_range"], gamma=case["gamma"])
    index, found = torch.tensor(case["train_index"]), stages(spec)
    for k, (stage, expected) in enumerate(zip(found, case["expected"], strict=True)):
        levels = [found[k - 1].end if k else 1, stage.start, stage.end]
        close(levels, [expected[f"{key}_sigma"] for key in ("raw_start", "start", "end")], 1e-6)
        close(stage.timestep(index), expected["train_timestep"], 1e-3)
        close(ratio(index), expected["train_ratio"], 1e-6)
        timesteps, ratios = stage.sampling_grid(case["sample_steps"])
        close(timesteps, expected["sample_timesteps"], 1e-3)
        close(ratios, expected["sample_ratios"], 1e-6)
        if k:
            close([stage.alpha, stage.beta], [expected["jump_alpha"], expected["jump_beta"]], 1e-6)


@RECORDED.cases("unit_schedule")
@pytest.mark.parametrize("rounds", [1, 2])
def test_unit_schedule(case, rounds):
    """Through what the network is shown: a rank is a copy of the step's samples, and a count is a step's round."""
    group, frames = case["sync_group"], 8 * (case["max_frames"] - 1) + 1
    settings = (f"data.repeat={group}", f"train.global_batch={4 * rounds * group}", f"model.pixel_frames={frames}")
    objective = objective_of(*settings, f"objective.temporal.rounds={rounds}")
    prompt = Prompt(torch.zeros(1, 1), torch.zeros(1))
    batch = [Clip(Posterior(torch.zeros(1, case["units_in_clip"], 8, 8), torch.zeros(())), (8, 8), prompt, prompt)] * 4
    for rank, turns in enumerate(case["expected"]):
        for turn, expected in enumerate(turns):
            first = 4 * (rank * rounds + turn % rounds)
            slot = Slot(turn // rounds, 9, 0, range(first, first + 4))
            calls, _ = objective.prepare(batch, slot, Draws(0, slot))
            assert [sum(clip.shape[2] for clip in call.clips) for call in calls] == expected


@RECORDED.cases("training_step")
def test_training_step(case):
    objective = objective_of()
    if not case["autoregressive"]:
        objective._spec = objective._spec.model_copy(update={"temporal": None})
    objective.unit_counts = lambda slot: case["units_per_stage"]
    latents, noise, context, pooled, mask = (
        tensor(case[k]) for k in ("raw_latent", "noise", "context", "pooled", "mask")
    )
    prompts = [Prompt(*pair) for pair in zip(map(torch.Tensor.__getitem__, context, mask.bool()), pooled, strict=True)]
    batch = [Clip(Posterior(x, torch.zeros(())), (8, 8), p, None) for x, p in zip(latents, prompts, strict=True)]
    expected = case["expected"]["samples"]

    def normal_for(name, number, shape):
        if name != "noise":
            return filled("history", shape, 3.5)
        units = case["units_per_stage"]
        return noise[number, :, unit_frames(units[expected[number]["stage"]], 1)] if units else noise[number]

    uniforms = {"time": case["timestep_draw"], "corruption": case["corruption_draw"], "text dropout": [1] * len(batch)}
    draws = mock.Mock(uniform=lambda name: torch.tensor(uniforms[name]), normal_for=normal_for)
    calls, counts = objective.prepare(batch, Slot(0, 1, 0, range(len(batch))), draws)
    network = flux()
    for stage, call in enumerate(calls):
        own, predictions = [s for s in expected if s["stage"] == stage], network(*call[:3])
        close(call.timestep, [sample["timestep"] for sample in own], 1e-3)
        for number, sample in enumerate(own):
            close(call.target[number], sample["target"], 2e-4)
            close(predictions[number], sample["prediction"], 2e-4)
            for clip, wanted in zip(call.clips, sample["clips"], strict=True):
                close(clip[number], wanted, 2e-4)
    total = objective.loss("flow", {"model": network}, calls, {})["flow"].sum
    close(total / counts["flow"], case["expected"]["loss"], 2e-4)


@RECORDED.cases("positions")
def test_positions(case):
    places = positions([torch.zeros(1, 1, *shape) for shape in case["clip_shapes_thw"]])
    close(places, case["expected"]["position_ids"], 1e-6)
    if text := case["text_mask"]:
        tokens = (torch.zeros(1, len(text), 1), torch.tensor([text]).bool(), torch.zeros(1, len(places), 1))
        rows = JointAttention().split(*tokens, (places, places), places[:, 0]).mask[0, 0].int().tolist()
        for row, wanted, counts in zip(
            rows, case["expected"]["attention_rows"], [*text, *[1] * len(places)], strict=True
        ):
            assert not counts or "".join(map(str, row)) == wanted


@RECORDED.cases("generation")
def test_generation(case):
    steps = {"steps": case["first_unit_steps"], "later_steps": case["later_unit_steps"]}
    guidance = {"guidance": case["first_unit_guidance"], "later_guidance": case["later_unit_guidance"]}
    prompts = Prompts.of(
        [
            Prompt(tensor(case[f"{side}context"])[0, : sum(case[f"{side}mask"])], tensor(case[f"{side}pooled"])[0])
            for side in ("negative_", "")
        ]
    )
    specs = (SamplerSpec.of("pyramid_staged", **steps, **guidance), ObjectiveSpec.of("pyramid_flow", temporal={}))
    ascent = Ascent(flux(), prompts, *specs, lambda shape, *_: filled("block", shape, 3.5))
    close(ascent.clip(tensor(case["noise"])), case["expected"], 1e-3)


@RECORDED.cases("learning_rate")
def test_learning_rate(case):
    shared = {"warmup": "inclusive", "warmup_steps": case["warmup"]}
    schedules = {
        "constant_with_warmup": ScheduleSpec.of(initial_factor=1e-6 / case["lr"], **shared),
        "cosine": ScheduleSpec.of("cosine", final_factor=case["min_lr"] / case["lr"], **shared),
    }
    for name, expected in case["expected"].items():
        rates = [case["lr"] * schedules[name].factor(done, case["total"]) for done in range(case["total"])]
        assert rates == pytest.approx(expected, rel=1e-9, abs=0)


@NETWORKS.cases("vae")
@torch.no_grad()
def test_vae(case):
    section = NETWORKS["vae"]
    vae = fill_weights(CausalVae(section["config"]), section, gains=True)
    assert (len(vae.state_dict()), sum(p.numel() for p in vae.parameters())) == (
        section["entries"],
        section["parameters"],
    )
    close(getattr(vae, case["op"])(tensor(case["input"]), case["window"], case["tile"]), case["expected"], 1e-4)


@NETWORKS.cases("mmdit")
def test_mmdit(case):
    section = NETWORKS["mmdit"]

    def scale(key):
        return case.get("qk_scale") if key.split(".")[-2] in ("to_q", "to_k", "add_q_proj", "add_k_proj") else None

    network = SD3(section["config"], causal=case["causal"])
    fill_weights(network, section, gains=True, name=lambda key: key.replace("norm_added", "norm_add"), scale=scale)
    assert len(network.state_dict()) == section["entries"]
    assert sum(parameter.numel() for parameter in network.parameters()) == section["parameters"]
    close(network.pos_embed.pos_embed, section["position_table"], 1e-4)
    prompts = Prompts(tensor(case["context"]), torch.tensor(case["mask"]).bool(), tensor(case["pooled"]))
    close(network(list(map(tensor, case["clips"])), torch.tensor(case["timestep"]), prompts), case["expected"], 1e-4)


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
        assert frames == list(range(unit_frames(unit, 2).start))


def test_a_fresh_network_predicts_zero():
    network = build_network(resolve(PYRAMID).manifest, "model")
    prompts = Prompts.of([Prompt(torch.ones(2, 32), torch.ones(32))])
    assert not network([torch.ones(1, 12, 1, 4, 4)], torch.ones(1), prompts).any()


@pytest.mark.parametrize(("name", "count"), [("", 1.97e9), ("_image", 1.97e9), ("_sd3", 2_028_334_144)])
def test_the_full_manifests_have_the_published_counts_and_decay_no_vector(name, count):
    manifest = resolve(FULL.with_stem(f"pyramid_flow{name}")).manifest
    with torch.device("meta"):
        parameters = dict(skeleton(manifest, "model").named_parameters())
    total = sum(parameter.numel() for parameter in parameters.values())
    assert (total if isinstance(count, int) else round(total, -7)) == count
    undecayed = group_members("model", parameters, manifest.optimizer)["vectors"]
    assert undecayed == [key for key, parameter in parameters.items() if parameter.ndim == 1]


def test_the_vae_has_the_published_count():
    config = NETWORKS["vae"]["config"] | {"encoder_out_channels": 16}
    for side, layers in (("encoder", 2), ("decoder", 3)):
        config |= {f"{side}_block_out_channels": [128, 256, 512, 512], f"{side}_layers_per_block": [layers] * 4}
    with torch.device("meta"):
        weights = CausalVae(config).state_dict()
    assert (len(weights), sum(values.numel() for values in weights.values())) == (260, 335_402_067)
