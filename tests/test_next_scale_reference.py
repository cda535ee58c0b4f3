"""STAR's and VAR's recorded values."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import NEXT_SCALE, ROOT, blueprint
from recorded import Recorded, close, fill_with_sines, tensor

from runner.data.order import Members
from runner.data.shuffling import Curricular
from runner.manifest.kinds import OptimizerSpec, SamplerSpec, ScheduleSpec
from runner.manifest.resolve import resolve
from runner.recipes.next_scale import published
from runner.recipes.next_scale.dataset import Picture
from runner.recipes.next_scale.model_specs import TokenizerSpec
from runner.recipes.next_scale.quantizer import convolution_of
from runner.recipes.next_scale.sampler import paint, probabilities
from runner.recipes.next_scale.specs import Progressive
from runner.recipes.next_scale.tokenizer import Tokenizer
from runner.recipes.next_scale.transformer import rope_angles, rotate
from runner.train.draws import Draws, Slot
from runner.train.optimizer import group_members
from runner.train.weights.fresh import build_network
from runner.train.weights.sources import InMemory, read_whole
from runner.vision.attention import Prompt, Prompts

RECORDED = Recorded("next_scale_t2i")
SCALES = [1, 2, 3, 4]
TINY = (f"scales={SCALES}", "depth=2", "heads=2", "head_size=8", "text.width=6", "text.pooled_width=6")
TINY += ("tokenizer.vocabulary=16", "tokenizer.code_width=3", "tokenizer.pretrained=a/b")
ABSOLUTE = ("positions=learned", "qk_norm=false", "shared_adaln=true")
HELD_OUT = Slot(0, 24, 0, range(2), training=False)


def manifest_with(*keys, objective=()):
    return resolve(NEXT_SCALE, ["unset=init", *(f"model.{key}" for key in (*TINY, *keys)), *objective]).manifest


def tokenizer():
    made = Tokenizer(TokenizerSpec(width=32, multipliers=[1], layers=1, vocabulary=16, code_width=3), SCALES)
    made.quantize.load_state_dict(RECORDED.case("quantise")[0].weights)
    return made


def recorded_batch():
    given, tokens = RECORDED.case("tiny_transformer")[0], tensor(RECORDED["quantise"]["expected"]["indices"])
    prompts = [
        Prompt(text[mask.bool()], pooled)
        for text, mask, pooled in zip(given.text_states, given.text_mask, given.pooled, strict=True)
    ]
    return [Picture(own, [prompt], prompt, tokenizer().codes()) for own, prompt in zip(tokens, prompts, strict=True)]


def terms_of(manifest, network, batch, slot):
    objective = manifest.objective.build(manifest)
    inputs, counts = objective.prepare(batch, slot, Draws(0, slot))
    terms = objective.loss("prediction", {"model": network}, inputs, {})
    return inputs, {name: term.sum / counts[name] for name, term in terms.items()}


def test_every_recorded_case_is_checked():
    assert all(f'"{name}"' in Path(__file__).read_text() for name in RECORDED)


def test_quantisation():
    (given, expected, atol), made = RECORDED.case("quantise"), tokenizer()
    rebuilt, tokens, loss = made.quantizer().straight_through(given.f.requires_grad_(), 0.25)
    loss.mean().backward()
    teacher = made.codes().quantizer(SCALES).teacher_input(tokens, 4)
    ours = (tokens, rebuilt, teacher, loss.mean(), given.f.grad, made.quantize.embedding.weight.grad)
    for got, theirs in zip(ours, expected.values(), strict=True):
        close(got, theirs, atol)
    given, expected, _ = RECORDED.case("phi_index")
    assert [[convolution_of(k, count) for k in range(count)] for count in given.num_scales] == expected["index"]


def test_the_mask_and_rope():
    given, expected, atol = RECORDED.case("block_causal_mask")
    network = build_network(manifest_with(f"scales={given.scales}", objective=["unset=objective.progressive"]), "model")
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
        network(torch.zeros(1, 13, 3), Prompts.of(recorded_batch()[0].prompts), torch.arange(14))
    close(attention.call_args_list[0].args[3] == 0, expected["allowed"], atol)
    assert network.levels.tolist() == expected["level"]
    given, expected, atol = RECORDED.case("rope")
    angles = rope_angles(given.scales, given.head_dim, given.extent, given.theta)
    close(rotate(given.x, torch.stack([angles.cos(), angles.sin()])), expected["y"], atol)


@pytest.mark.parametrize(
    ("name", "options"), [("tiny_transformer", ()), ("tiny_transformer_absolute_shared_adaln", ABSOLUTE)]
)
def test_a_batch_gives_the_logits_that_each_sample_gave_alone(name, options):
    (given, expected, atol), manifest = RECORDED.case(name), manifest_with(*options)
    network, logits = fill_with_sines(manifest.model.build(), given.a), []
    network.register_forward_hook(lambda *call: logits.append(call[2]))
    _, terms = terms_of(manifest, network, recorded_batch(), HELD_OUT)
    close(logits[0][-expected["logits"]["shape"][0] :], expected["logits"], atol)
    for key in ("L_mean", "L_tail", "acc_mean", "acc_tail"):
        close(terms[key], expected[key], atol)
    if not options:
        shapes = {key: list(p.shape) for key, p in network.named_parameters()}
        assert {key: shape for key, shape in shapes.items() if "blocks.1." not in key} == expected["parameter_shapes"]
        for each in (manifest, resolve(ROOT / "manifests/full/next_scale_t2i.toml").manifest):
            assert sorted(group_members("model", shapes, each.optimizer)[""]) == sorted(expected["weight_decayed"])


@pytest.mark.parametrize(("released", "key"), [(False, "indices"), (True, "indices_released_behaviour")])
@torch.no_grad()
def test_greedy_sampling(released, key):
    given, expected, atol = RECORDED.case("greedy_sampling")
    spec = SamplerSpec.of("next_scale", **vars(given), released_guidance=released)
    prompts = Prompts.of([picture.prompts[0] for picture in recorded_batch()])
    tokens, features = paint(
        fill_with_sines(manifest_with().model.build(), 0.37), prompts, tokenizer().quantizer(), spec
    )
    close(tokens, expected[key], 0)
    if not released:
        close(features, expected["f_hat"], atol)


@pytest.mark.parametrize("options", [(), ABSOLUTE, ("cross_attention=false", "level_table=false", "final_norm=false")])
@torch.no_grad()
def test_cached_sampling_agrees_with_teacher_forcing(options):
    network, quantizer, logits = (
        fill_with_sines(manifest_with(*options).model.build(), 0.37),
        tokenizer().quantizer(),
        [],
    )
    network.register_forward_hook(lambda *call: logits.append(call[2]))
    prompts = Prompts.of([picture.prompts[0] for picture in recorded_batch()])
    tokens, _ = paint(network, prompts, quantizer, SamplerSpec.of("next_scale", top_p=1.0))
    forced = network(quantizer.teacher_input(tokens, 4).expand(2, -1, -1), prompts, torch.arange(30))
    torch.testing.assert_close(torch.cat(logits[:4], 1), forced, atol=1e-4, rtol=0)


def test_the_autoencoder():
    given, expected, atol = RECORDED.case("tiny_autoencoder")
    made = Tokenizer(TokenizerSpec(width=given.ch, vocabulary=given.vocab, code_width=given.code_dim), [1, 2])
    assert sum(parameter.numel() for parameter in fill_with_sines(made, given.a).parameters()) == expected["parameters"]
    c, y, x = torch.meshgrid(torch.arange(3), torch.arange(32), torch.arange(32), indexing="ij")
    close(made.features((given.a * x + 0.2 * y * (c + 1)).sin()[None]), expected["f"], atol)
    close(made.decode(given.z).clamp(-1, 1)[:, :, ::5, ::5], expected["decoded"], atol)


def test_top_k_and_top_p():
    given, expected, atol = RECORDED.case("top_k_top_p")
    close(probabilities(given.logits, given.top_k, given.top_p), expected["probabilities"], atol)
    assert probabilities(torch.tensor([1.0, 2, 2]), 1, 1.0).tolist() == [0, 0.5, 0.5]


def test_the_schedules():
    given, expected, atol = RECORDED.case("lr_wd_schedule")
    for curve, rates in expected["lr"].items():
        schedule = ScheduleSpec.of("var", curve=curve, warmup_share=given.warmup_iters / given.total_iters)
        close([given.peak_lr * schedule.factor(step, given.total_iters) for step in given.iters], rates, atol)
    optimizer = OptimizerSpec.of(lr=0.0, weight_decay=given.wd, final_weight_decay=given.wd_end)
    close([optimizer.scheduled_decay(step, given.total_iters) for step in given.iters], expected["wd"], atol)


def test_the_curriculum_s_weights():
    given, expected, atol = RECORDED.case("curriculum_weights")
    stream = Curricular(Members(np.arange(given.rows), range(given.rows), [0], 0, 0), given.rows, given.total_epochs)
    bins = np.repeat(np.arange(10), np.diff(stream._bounds))
    for epoch, weights in zip(given.epochs, expected["weights"], strict=True):
        close([stream.weight(number, epoch) for number in bins], weights, atol)


def test_progressive_training():
    given, expected, atol = RECORDED.case("progressive")
    steps, manifest = given.total_iters, manifest_with()
    spec = Progressive(
        until=given.pg, first_scale=given.pg0, start=given.warmup_iters / steps, ramp=given.stage_warmup_iters / steps
    )
    manifest = SimpleNamespace(
        model=manifest.model, objective=manifest.objective.model_copy(update={"progressive": spec})
    )
    batch = [picture._replace(tokens=own) for picture, own in zip(recorded_batch(), given.targets, strict=True)]
    losses = [
        terms_of(manifest, lambda *call: given.logits[:, call[2]], batch, Slot(step, steps, 0, range(2)))[1][
            "cross_entropy"
        ]
        for step in range(steps)
    ]
    assert [spec.last_scale(step, steps, 4) for step in range(steps)] == expected["stage"]
    close([spec.newest_weight(step, steps, 4) for step in range(steps)], expected["newest_scale_weight"], atol)
    close(losses, expected["loss"], atol)


def test_dropped_tokens_are_as_if_masked_and_held_out_rows_drop_nothing():
    settings = ("objective.keep_tokens=20", "objective.label_smoothing=0.1", "objective.drop_text=1.0")
    manifest, logits = manifest_with("depth=1", objective=settings), []
    network, batch = fill_with_sines(manifest.model.build(), 0.37), recorded_batch()
    network.register_forward_hook(lambda *call: logits.append(call[2]))
    inputs, terms = terms_of(manifest, network, batch, Slot(20, 24, 0, range(2)))
    places = inputs.places
    assert places[:14].tolist() == list(range(14)) and len(places.unique()) == 20
    assert not torch.equal(places, terms_of(manifest, network, batch, Slot(21, 24, 0, range(2)))[0].places)
    close(
        terms["cross_entropy"],
        F.cross_entropy(logits[0].mT, inputs.tokens[:, places], label_smoothing=0.1).item(),
        1e-5,
    )
    close(terms["L_tail"], F.cross_entropy(logits[0][:, 14:].mT, inputs.tokens[:, places[14:]]).item(), 1e-5)

    other = [picture._replace(empty=Prompt(torch.ones(1, 6), torch.ones(6))) for picture in batch]
    attend, unseen = F.scaled_dot_product_attention, torch.full((30,), -torch.inf).index_fill(0, places, 0)

    def masking(q, k, v, mask, scale):
        return attend(q, k, v, mask + unseen if k.shape[2] == 30 else mask, scale=scale)

    with mock.patch.object(F, "scaled_dot_product_attention", masking):
        terms_of(manifest, network, other, HELD_OUT)
    torch.testing.assert_close(logits[-1][:, places], logits[0])


def test_resolution_adaptation():
    given, expected, atol = RECORDED.case("resolution_adaptation")
    old = {
        "lvl_embed.weight": given.lvl_embed,
        "pos_1LC": torch.ones(1, 5, 4),
        "blocks.0.cross_attn.q_bias": torch.ones(4),
    }
    grown = published.adapted(InMemory(old), manifest_with(*ABSOLUTE, "heads=1", "head_size=4").model, 0)
    new = read_whole(grown, grown.outlines)
    close(new["lvl_embed.weight"], expected["lvl_embed"], atol)
    assert new.keys() == old.keys() and (new["pos_1LC"] == 1).sum() == 20 and new["pos_1LC"].shape == (1, 30, 4)


def test_first_weights_have_the_published_deviations():
    network, usual = build_network(manifest_with("heads=24", "shared_adaln=true"), "model"), (3 * 192) ** -0.5
    factors = {"head_logits": 0.02, "blocks.1.attn.proj": 0.5, "blocks.1.ffn.fc2": 0.5, "blocks.1.cross_attn.proj": 1}
    for name, factor in factors.items():
        assert network.get_submodule(name).weight.std().item() == pytest.approx(factor * usual, rel=0.1)
    gates = network.blocks[0].ada_gss[0, 0].std(1) * 192**0.5
    assert gates.tolist() == pytest.approx([5e-5] * 2 + [0.5] * 4, rel=0.2)


def test_the_full_manifests_have_the_published_counts():
    stages = [stage.manifest for stage in resolve(ROOT / "manifests/full/next_scale_t2i_1024.toml").stages()]
    assert [(m.model.pixels, m.model.ends[-1]) for m in stages] == [(256, 680), (256, 680), (512, 2240), (1024, 9451)]
    shallow = resolve(ROOT / "manifests/full/next_scale_t2i_start.toml", ["model.depth=16"]).manifest
    tokenizer = resolve(ROOT / "manifests/full/next_scale_tokenizer.toml").manifest
    plans = [blueprint(manifest).changing for manifest in (stages[-1], shallow, tokenizer)]
    deep, shallow, tokenizer = (sum(outline.numel() for outline in plan.values()) for plan in plans)
    assert (round(deep / 1e9, 1), round(shallow / 1e9, 2), tokenizer, len(plans[2])) == (1.7, 0.27, 108_948_355, 323)
