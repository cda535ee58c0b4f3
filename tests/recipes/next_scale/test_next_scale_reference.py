"""STAR's and VAR's recorded values."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import NEXT_SCALE, ROOT, meta_model
from recorded import Recorded, close, fill_with_sines, settings, tensor

from runner.data.shuffling import Curricular
from runner.diffusion.attention import Prompt, Prompts
from runner.hub.weights import InMemoryWeights, read_tensors
from runner.manifest.resolve import resolve
from runner.models.random_init import build_network
from runner.plugin import BucketRows, Draws, MicroBatch, ObjectiveSpec, OptimizerSpec, SamplerSpec, ScheduleSpec
from runner.recipes.next_scale import convert
from runner.recipes.next_scale.data import TokenizedImage
from runner.recipes.next_scale.model import rope_angles, rotate
from runner.recipes.next_scale.sampler import paint, probabilities
from runner.recipes.next_scale.tokenizer.config import TokenizerSpec
from runner.recipes.next_scale.tokenizer.model import Tokenizer
from runner.recipes.next_scale.tokenizer.quantizer import CONVOLUTIONS, Codes, convolution_of
from runner.train.optimizer import group_members

RECORDED = Recorded("next_scale_t2i")
TINY = RECORDED.case("tiny_transformer")[0]
ABSOLUTE = ("positions=learned", "qk_norm=false", "shared_adaln=true")
BLANK = Prompt(torch.ones(1, TINY.text_dim), torch.ones(TINY.pooled.shape[1]))

# The format fixes these: no case states them.
COMMITMENT = 0.25
ROW_FREQUENCY, DECODED_STRIDE = 0.2, 5
CURRICULUM_BINS = 10


def manifest_with(*keys, given=TINY, further=()):
    """With a case's sizes. Progressive training stays on, for held-out rows to ignore, and suits any scales."""
    sizes = {
        "scales": given.scales,
        "depth": given.depth,
        "heads": given.heads,
        "head_size": given.width // given.heads,
        "text.width": given.text_dim,
        "text.pooled_width": given.pooled.shape[1],
        "tokenizer.vocabulary": given.vocab,
        "tokenizer.code_width": given.code_dim,
    }
    model = [*settings("model", sizes), *(f"model.{key}" for key in ("tokenizer.pretrained=a/b", *keys))]
    return resolve(NEXT_SCALE, ["unset=init", "objective.progressive.first_scale=0", *model, *further]).manifest


def recorded_manifest(given):
    rope = (f"rope_base={given.theta}", f"rope_extent={given.extent}") if given.rope else ("positions=learned",)
    switches = settings("model", {"qk_norm": given.qk_norm, "shared_adaln": given.shared_adaln})
    manifest = manifest_with(*rope, given=given, further=switches)
    assert manifest.model.width == given.width
    return manifest


def tokenizer():
    given = RECORDED.case("quantise")[0]
    vocabulary, code_width = given.weights["embedding.weight"].shape
    spec = TokenizerSpec(width=32, multipliers=[1], layers=1, vocabulary=vocabulary, code_width=code_width)
    made = Tokenizer(spec, given.scales)
    made.quantize.load_state_dict(given.weights)
    return made


def recorded_prompts(given=TINY):
    rows = zip(given.text_states, given.text_mask, given.pooled, strict=True)
    return [Prompt(text[mask.bool()], pooled) for text, mask, pooled in rows]


def recorded_batch(given=TINY):
    rows = zip(tensor(RECORDED["quantise"]["expected"]["indices"]), recorded_prompts(given), strict=True)
    codes = tokenizer().codes()
    return [TokenizedImage(tokens, [prompt], prompt, codes) for tokens, prompt in rows]


def held_out(batch):
    return MicroBatch(0, 24, 0, range(len(batch)), training=False)


def terms_of(manifest, network, batch, micro_batch):
    objective = manifest.objective.build(manifest)
    inputs, counts = objective.prepare(batch, micro_batch, Draws(0, micro_batch))
    terms = objective.loss("prediction", {"model": network}, inputs, {})
    return inputs, {name: term.sum / counts[name] for name, term in terms.items()}


def test_every_recorded_case_is_checked():
    assert all(f'"{name}"' in Path(__file__).read_text() for name in RECORDED)


def test_the_defaults_are_the_published_settings():
    model, schedule = manifest_with().model, ScheduleSpec.of("var")
    assert (model.positions, model.rope_base, model.rope_extent) == ("rope", 10000, 64)
    assert model.qk_norm and not model.shared_adaln
    assert (schedule.initial_factor, schedule.final_factor) == (0.005, 0.01)
    assert ObjectiveSpec.of("next_scale").label_smoothing == 0


def test_quantisation():
    (given, expected, atol), made = RECORDED.case("quantise"), tokenizer()
    rebuilt, tokens, loss = made.quantizer().straight_through(given.f.requires_grad_(), COMMITMENT)
    loss.mean().backward()
    teacher = made.codes().quantizer(given.scales).teacher_input(tokens, len(given.scales))
    ours = {"indices": tokens, "f_hat": rebuilt, "teacher_input": teacher, "vq_loss": loss.mean()}
    ours |= {"grad_f": given.f.grad, "grad_codebook": made.quantize.embedding.weight.grad}
    assert ours.keys() == expected.keys()
    for key, got in ours.items():
        close(got, expected[key], atol)
    given, expected, _ = RECORDED.case("phi_index")
    assert [[convolution_of(k, count) for k in range(count)] for count in given.num_scales] == expected["index"]


def test_the_mask_and_rope():
    given, expected, atol = RECORDED.case("block_causal_mask")
    network = build_network(manifest_with(f"scales={given.scales}"), "model")
    length = sum(side**2 for side in given.scales)
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
        network(torch.zeros(1, length - 1, TINY.code_dim), Prompts.of([BLANK]), torch.arange(length))
    close(attention.call_args_list[0].args[3] == 0, expected["allowed"], atol)
    assert network.levels.tolist() == expected["level"]
    given, expected, atol = RECORDED.case("rope")
    angles = rope_angles(given.scales, given.head_dim, given.extent, given.theta)
    close(rotate(given.x, torch.stack([angles.cos(), angles.sin()])), expected["y"], atol)


@pytest.mark.parametrize("name", ["tiny_transformer", "tiny_transformer_absolute_shared_adaln"])
def test_a_batch_gives_the_logits_that_each_sample_gave_alone(name):
    given, expected, atol = RECORDED.case(name)
    manifest, batch = recorded_manifest(given), recorded_batch(given)
    network, logits = fill_with_sines(manifest.model.build(), given.a), []
    network.register_forward_hook(lambda *call: logits.append(call[2]))
    _, terms = terms_of(manifest, network, batch, held_out(batch))
    close(logits[0][-expected["logits"]["shape"][0] :], expected["logits"], atol)
    for key in ("L_mean", "L_tail", "acc_mean", "acc_tail"):
        close(terms[key], expected[key], atol)
    if name == "tiny_transformer":
        shapes = {key: list(p.shape) for key, p in network.named_parameters()}
        listed = {key: shape for key, shape in shapes.items() if not re.match(r"blocks\.[1-9]", key)}
        assert listed == expected["parameter_shapes"]
        for each in (manifest, resolve(ROOT / "manifests/full/next_scale_t2i.toml").manifest):
            assert sorted(group_members("model", shapes, each.optimizer)[""]) == sorted(expected["weight_decayed"])


@pytest.mark.parametrize(("released", "key"), [(False, "indices"), (True, "indices_released_behaviour")])
@torch.no_grad()
def test_greedy_sampling(released, key):
    given, expected, atol = RECORDED.case("greedy_sampling")
    spec = SamplerSpec.of("next_scale", **vars(given), released_guidance=released)
    network = fill_with_sines(recorded_manifest(TINY).model.build(), TINY.a)
    tokens, features = paint(network, Prompts.of(recorded_prompts()[:2]), tokenizer().quantizer(), spec)
    close(tokens, expected[key], 0)
    if not released:
        close(features, expected["f_hat"], atol)


@pytest.mark.parametrize("options", [(), ABSOLUTE, ("cross_attention=false", "level_table=false", "final_norm=false")])
@torch.no_grad()
def test_cached_sampling_agrees_with_teacher_forcing(options):
    network, logits = fill_with_sines(manifest_with(*options).model.build(), TINY.a), []
    quantizer, scales = tokenizer().quantizer(), len(TINY.scales)
    network.register_forward_hook(lambda *call: logits.append(call[2]))
    prompts = Prompts.of(recorded_prompts()[:2])
    tokens, _ = paint(network, prompts, quantizer, SamplerSpec.of("next_scale", top_p=1.0))
    forced = network(quantizer.teacher_input(tokens, scales).expand(2, -1, -1), prompts, torch.arange(tokens.shape[1]))
    torch.testing.assert_close(torch.cat(logits[:scales], 1), forced, atol=1e-4, rtol=0)


def test_the_autoencoder():
    given, expected, atol = RECORDED.case("tiny_autoencoder")
    spec = TokenizerSpec(width=given.ch, vocabulary=given.vocab, code_width=given.code_dim)
    made = Tokenizer(spec, [1, given.z.shape[-1]])
    assert sum(parameter.numel() for parameter in fill_with_sines(made, given.a).parameters()) == expected["parameters"]
    height, width = (cells * 2 ** (len(spec.multipliers) - 1) for cells in expected["f"]["shape"][2:])
    c, y, x = torch.meshgrid(torch.arange(3), torch.arange(height), torch.arange(width), indexing="ij")
    close(made.features((given.a * x + ROW_FREQUENCY * y * (c + 1)).sin()[None]), expected["f"], atol)
    close(made.decode(given.z).clamp(-1, 1)[:, :, ::DECODED_STRIDE, ::DECODED_STRIDE], expected["decoded"], atol)


def test_top_k_and_top_p():
    given, expected, atol = RECORDED.case("top_k_top_p")
    close(probabilities(given.logits, given.top_k, given.top_p), expected["probabilities"], atol)
    assert probabilities(torch.tensor([1.0, 2, 2]), 1, 1.0).tolist() == [0, 0.5, 0.5]


def test_the_schedules():
    given, expected, atol = RECORDED.case("lr_wd_schedule")
    factors = {"initial_factor": given.start_ratio, "final_factor": given.end_ratio}
    for curve, rates in expected["lr"].items():
        schedule = ScheduleSpec.of("var", curve=curve, warmup_share=given.warmup_iters / given.total_iters, **factors)
        close([given.peak_lr * schedule.factor(step, given.total_iters) for step in given.iters], rates, atol)
    optimizer = OptimizerSpec.of(lr=0.0, weight_decay=given.wd, final_weight_decay=given.wd_end)
    close([optimizer.scheduled_decay(step, given.total_iters) for step in given.iters], expected["wd"], atol)


def test_the_curriculum_s_weights():
    given, expected, atol = RECORDED.case("curriculum_weights")
    stream = Curricular(BucketRows(np.arange(given.rows), range(given.rows), [0], 0, 0), given.rows, given.total_epochs)
    bins = np.repeat(np.arange(CURRICULUM_BINS), np.diff(stream._bounds))
    for epoch, weights in zip(given.epochs, expected["weights"], strict=True):
        close([stream.weight(number, epoch) for number in bins], weights, atol)


def test_progressive_training():
    given, expected, atol = RECORDED.case("progressive")
    steps, scales, (rows, _, vocabulary) = given.total_iters, len(given.scales), given.logits.shape
    shares = {"until": given.pg, "start": given.warmup_iters / steps, "ramp": given.stage_warmup_iters / steps}
    objective = settings("objective.progressive", {"first_scale": given.pg0, **shares})
    objective += settings("objective", {"label_smoothing": given.label_smoothing})
    manifest = manifest_with(f"scales={given.scales}", further=objective)
    # The logits are given, so the codes need only have a row for each token.
    codes = Codes(torch.zeros(vocabulary, 1), torch.zeros(CONVOLUTIONS, 1, 1, 3, 3), torch.zeros(CONVOLUTIONS, 1))
    batch, spec = (
        [TokenizedImage(tokens, [BLANK], BLANK, codes) for tokens in given.targets],
        manifest.objective.progressive,
    )

    def network(teacher, prompts, places):
        return given.logits[:, places]

    micro_batches = (MicroBatch(step, steps, 0, range(rows)) for step in range(steps))
    losses = [terms_of(manifest, network, batch, micro_batch)[1]["cross_entropy"] for micro_batch in micro_batches]
    assert [spec.last_scale(step, steps, scales) for step in range(steps)] == expected["stage"]
    close([spec.newest_weight(step, steps, scales) for step in range(steps)], expected["newest_scale_weight"], atol)
    close(losses, expected["loss"], atol)


def test_dropped_tokens_are_as_if_masked_and_held_out_rows_drop_nothing():
    coarse, last = sum(side**2 for side in TINY.scales[:-1]), TINY.scales[-1] ** 2
    kept, length = coarse + last * 3 // 8, coarse + last
    dropping = settings("objective", {"keep_tokens": kept, "label_smoothing": 0.1, "drop_text": 1.0})
    manifest, logits = manifest_with("depth=1", further=dropping), []
    network, batch = fill_with_sines(manifest.model.build(), TINY.a), recorded_batch()
    rows = range(len(batch))
    network.register_forward_hook(lambda *call: logits.append(call[2]))
    inputs, terms = terms_of(manifest, network, batch, MicroBatch(20, 24, 0, rows))
    places = inputs.places
    assert places[:coarse].tolist() == list(range(coarse)) and len(places.unique()) == kept
    assert not torch.equal(places, terms_of(manifest, network, batch, MicroBatch(21, 24, 0, rows))[0].places)
    close(
        terms["cross_entropy"],
        F.cross_entropy(logits[0].mT, inputs.tokens[:, places], label_smoothing=0.1).item(),
        1e-5,
    )
    close(terms["L_tail"], F.cross_entropy(logits[0][:, coarse:].mT, inputs.tokens[:, places[coarse:]]).item(), 1e-5)

    other = [picture._replace(empty=BLANK) for picture in batch]
    attend, unseen = F.scaled_dot_product_attention, torch.full((length,), -torch.inf).index_fill(0, places, 0)

    def masking(q, k, v, mask, scale):
        return attend(q, k, v, mask + unseen if k.shape[2] == length else mask, scale=scale)

    with mock.patch.object(F, "scaled_dot_product_attention", masking):
        terms_of(manifest, network, other, held_out(other))
    torch.testing.assert_close(logits[-1][:, places], logits[0])


def test_resolution_adaptation():
    given, expected, atol = RECORDED.case("resolution_adaptation")
    levels, width = given.lvl_embed.shape
    model = manifest_with(*ABSOLUTE, f"scales={given.new_scales}").model
    # Not by the manifest, which takes only head sizes that suit RoPE.
    model = model.model_copy(update={"heads": 1, "head_size": width})
    had, length = (sum(side**2 for side in scales) for scales in (given.new_scales[:levels], given.new_scales))
    old = {
        "lvl_embed.weight": given.lvl_embed,
        "pos_1LC": torch.ones(1, had, width),
        "blocks.0.cross_attn.q_bias": torch.ones(width),
    }
    grown = convert.adapt_weights(InMemoryWeights(old), model, 0)
    new = read_tensors(grown, grown.meta_tensors)
    close(new["lvl_embed.weight"], expected["lvl_embed"], atol)
    assert new.keys() == old.keys()
    assert (new["pos_1LC"] == 1).sum() == had * width and new["pos_1LC"].shape == (1, length, width)


def test_first_weights_have_the_published_deviations():
    sizes = ("depth=2", "heads=24", "head_size=8", "tokenizer.vocabulary=16")
    network, usual = build_network(manifest_with(*sizes, "shared_adaln=true"), "model"), (3 * 192) ** -0.5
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
    plans = [meta_model(manifest).changing for manifest in (stages[-1], shallow, tokenizer)]
    deep, shallow, tokenizer = (sum(meta.numel() for meta in plan.values()) for plan in plans)
    assert (round(deep / 1e9, 1), round(shallow / 1e9, 2), tokenizer, len(plans[2])) == (1.7, 0.27, 108_948_355, 323)
