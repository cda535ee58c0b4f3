"""Our quantizer, transformer, loss, sampler and schedules against values recorded from STAR and VAR."""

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
from runner.recipes.next_scale.sampler import sample_tokens, top_k_top_p_probabilities
from runner.recipes.next_scale.tokenizer.config import TokenizerSpec
from runner.recipes.next_scale.tokenizer.model import Tokenizer
from runner.recipes.next_scale.tokenizer.quantizer import CONVOLUTIONS, QuantizerWeights, convolution_index
from runner.train.optimizer import group_members

RECORDED = Recorded("next_scale_t2i")
TINY = RECORDED.case("tiny_transformer")[0]
ABSOLUTE = ("positions=learned", "qk_norm=false", "shared_adaln=true")
DUMMY_PROMPT = Prompt(torch.ones(1, TINY.text_dim), torch.ones(TINY.pooled.shape[1]))

# Constants of the original code that the recorded cases do not list.
COMMITMENT = 0.25
ROW_FREQUENCY, DECODED_STRIDE = 0.2, 5
CURRICULUM_BINS = 10


def manifest_with(*keys, case=TINY, extra=()):
    """Return a manifest with a case's sizes. Progressive training stays on, to check that evaluation ignores it."""
    sizes = {
        "scales": case.scales,
        "depth": case.depth,
        "heads": case.heads,
        "head_size": case.width // case.heads,
        "text.width": case.text_dim,
        "text.pooled_width": case.pooled.shape[1],
        "tokenizer.vocabulary": case.vocab,
        "tokenizer.code_width": case.code_dim,
    }
    model = [*settings("model", sizes), *(f"model.{key}" for key in ("tokenizer.pretrained=a/b", *keys))]
    return resolve(NEXT_SCALE, ["unset=init", "objective.progressive.first_scale=0", *model, *extra]).manifest


def recorded_manifest(case):
    rope = (f"rope_base={case.theta}", f"rope_extent={case.extent}") if case.rope else ("positions=learned",)
    switches = settings("model", {"qk_norm": case.qk_norm, "shared_adaln": case.shared_adaln})
    manifest = manifest_with(*rope, case=case, extra=switches)
    assert manifest.model.width == case.width
    return manifest


def tokenizer():
    case = RECORDED.case("quantise")[0]
    vocabulary, code_width = case.weights["embedding.weight"].shape
    spec = TokenizerSpec(width=32, multipliers=[1], layers=1, vocabulary=vocabulary, code_width=code_width)
    vqvae = Tokenizer(spec, case.scales)
    vqvae.quantize.load_state_dict(case.weights)
    return vqvae


def recorded_prompts(case=TINY):
    rows = zip(case.text_states, case.text_mask, case.pooled, strict=True)
    return [Prompt(text[mask.bool()], pooled) for text, mask, pooled in rows]


def recorded_batch(case=TINY):
    rows = zip(tensor(RECORDED["quantise"]["expected"]["indices"]), recorded_prompts(case), strict=True)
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


def test_quantization():
    (case, expected, atol), vqvae = RECORDED.case("quantise"), tokenizer()
    reconstruction, tokens, loss = vqvae.quantizer().straight_through(case.f.requires_grad_(), COMMITMENT)
    loss.mean().backward()
    teacher = vqvae.codes().quantizer(case.scales).teacher_input(tokens, len(case.scales))
    ours = {"indices": tokens, "f_hat": reconstruction, "teacher_input": teacher, "vq_loss": loss.mean()}
    ours |= {"grad_f": case.f.grad, "grad_codebook": vqvae.quantize.embedding.weight.grad}
    assert ours.keys() == expected.keys()
    for key, got in ours.items():
        close(got, expected[key], atol)
    case, expected, _ = RECORDED.case("phi_index")
    assert [[convolution_index(k, count) for k in range(count)] for count in case.num_scales] == expected["index"]


def test_the_mask_and_rope():
    case, expected, atol = RECORDED.case("block_causal_mask")
    network = build_network(manifest_with(f"scales={case.scales}"), "model")
    length = sum(side**2 for side in case.scales)
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
        network(torch.zeros(1, length - 1, TINY.code_dim), Prompts.of([DUMMY_PROMPT]), torch.arange(length))
    close(attention.call_args_list[0].args[3] == 0, expected["allowed"], atol)
    assert network.levels.tolist() == expected["level"]
    case, expected, atol = RECORDED.case("rope")
    angles = rope_angles(case.scales, case.head_dim, case.extent, case.theta)
    close(rotate(case.x, torch.stack([angles.cos(), angles.sin()])), expected["y"], atol)


@pytest.mark.parametrize("name", ["tiny_transformer", "tiny_transformer_absolute_shared_adaln"])
def test_a_batch_gives_the_logits_that_each_sample_gave_alone(name):
    case, expected, atol = RECORDED.case(name)
    manifest, batch = recorded_manifest(case), recorded_batch(case)
    network, logits = fill_with_sines(manifest.model.build(), case.a), []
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
    case, expected, atol = RECORDED.case("greedy_sampling")
    spec = SamplerSpec.of("next_scale", **vars(case), released_guidance=released)
    network = fill_with_sines(recorded_manifest(TINY).model.build(), TINY.a)
    tokens, features = sample_tokens(network, Prompts.of(recorded_prompts()[:2]), tokenizer().quantizer(), spec)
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
    tokens, _ = sample_tokens(network, prompts, quantizer, SamplerSpec.of("next_scale", top_p=1.0))
    forced = network(quantizer.teacher_input(tokens, scales).expand(2, -1, -1), prompts, torch.arange(tokens.shape[1]))
    torch.testing.assert_close(torch.cat(logits[:scales], 1), forced, atol=1e-4, rtol=0)


def test_the_autoencoder():
    case, expected, atol = RECORDED.case("tiny_autoencoder")
    spec = TokenizerSpec(width=case.ch, vocabulary=case.vocab, code_width=case.code_dim)
    vqvae = Tokenizer(spec, [1, case.z.shape[-1]])
    assert sum(parameter.numel() for parameter in fill_with_sines(vqvae, case.a).parameters()) == expected["parameters"]
    height, width = (cells * 2 ** (len(spec.multipliers) - 1) for cells in expected["f"]["shape"][2:])
    c, y, x = torch.meshgrid(torch.arange(3), torch.arange(height), torch.arange(width), indexing="ij")
    close(vqvae.features((case.a * x + ROW_FREQUENCY * y * (c + 1)).sin()[None]), expected["f"], atol)
    close(vqvae.decode(case.z).clamp(-1, 1)[:, :, ::DECODED_STRIDE, ::DECODED_STRIDE], expected["decoded"], atol)


def test_top_k_and_top_p():
    case, expected, atol = RECORDED.case("top_k_top_p")
    close(top_k_top_p_probabilities(case.logits, case.top_k, case.top_p), expected["probabilities"], atol)
    assert top_k_top_p_probabilities(torch.tensor([1.0, 2, 2]), 1, 1.0).tolist() == [0, 0.5, 0.5]


def test_the_schedules():
    case, expected, atol = RECORDED.case("lr_wd_schedule")
    factors = {"initial_factor": case.start_ratio, "final_factor": case.end_ratio}
    for curve, learning_rates in expected["lr"].items():
        schedule = ScheduleSpec.of("var", curve=curve, warmup_share=case.warmup_iters / case.total_iters, **factors)
        close([case.peak_lr * schedule.factor(step, case.total_iters) for step in case.iters], learning_rates, atol)
    optimizer = OptimizerSpec.of(lr=0.0, weight_decay=case.wd, final_weight_decay=case.wd_end)
    close([optimizer.scheduled_decay(step, case.total_iters) for step in case.iters], expected["wd"], atol)


def test_the_curriculum_weights():
    case, expected, atol = RECORDED.case("curriculum_weights")
    stream = Curricular(BucketRows(np.arange(case.rows), range(case.rows), [0], 0, 0), case.rows, case.total_epochs)
    bins = np.repeat(np.arange(CURRICULUM_BINS), np.diff(stream._bounds))
    for epoch, weights in zip(case.epochs, expected["weights"], strict=True):
        close([stream.weight(number, epoch) for number in bins], weights, atol)


def test_progressive_training():
    case, expected, atol = RECORDED.case("progressive")
    steps, scales, (rows, _, vocabulary) = case.total_iters, len(case.scales), case.logits.shape
    fractions = {"until": case.pg, "start": case.warmup_iters / steps, "ramp": case.stage_warmup_iters / steps}
    objective = settings("objective.progressive", {"first_scale": case.pg0, **fractions})
    objective += settings("objective", {"label_smoothing": case.label_smoothing})
    manifest = manifest_with(f"scales={case.scales}", extra=objective)
    # The logits are given, so the codes need only have a row for each token.
    codes = QuantizerWeights(
        torch.zeros(vocabulary, 1), torch.zeros(CONVOLUTIONS, 1, 1, 3, 3), torch.zeros(CONVOLUTIONS, 1)
    )
    batch, spec = (
        [TokenizedImage(tokens, [DUMMY_PROMPT], DUMMY_PROMPT, codes) for tokens in case.targets],
        manifest.objective.progressive,
    )

    def network(teacher, prompts, positions):
        return case.logits[:, positions]

    micro_batches = (MicroBatch(step, steps, 0, range(rows)) for step in range(steps))
    losses = [terms_of(manifest, network, batch, micro_batch)[1]["cross_entropy"] for micro_batch in micro_batches]
    assert [spec.last_scale(step, steps, scales) for step in range(steps)] == expected["stage"]
    close([spec.newest_weight(step, steps, scales) for step in range(steps)], expected["newest_scale_weight"], atol)
    close(losses, expected["loss"], atol)


def test_dropped_tokens_are_as_if_masked_and_held_out_rows_drop_nothing():
    coarse, last = sum(side**2 for side in TINY.scales[:-1]), TINY.scales[-1] ** 2
    kept, length = coarse + last * 3 // 8, coarse + last
    dropping = settings("objective", {"keep_tokens": kept, "label_smoothing": 0.1, "drop_text": 1.0})
    manifest, logits = manifest_with("depth=1", extra=dropping), []
    network, batch = fill_with_sines(manifest.model.build(), TINY.a), recorded_batch()
    rows = range(len(batch))
    network.register_forward_hook(lambda *call: logits.append(call[2]))
    inputs, terms = terms_of(manifest, network, batch, MicroBatch(20, 24, 0, rows))
    positions = inputs.positions
    assert positions[:coarse].tolist() == list(range(coarse)) and len(positions.unique()) == kept
    assert not torch.equal(positions, terms_of(manifest, network, batch, MicroBatch(21, 24, 0, rows))[0].positions)
    close(
        terms["cross_entropy"],
        F.cross_entropy(logits[0].mT, inputs.tokens[:, positions], label_smoothing=0.1).item(),
        1e-5,
    )
    close(terms["L_tail"], F.cross_entropy(logits[0][:, coarse:].mT, inputs.tokens[:, positions[coarse:]]).item(), 1e-5)

    other = [image._replace(empty_prompt=DUMMY_PROMPT) for image in batch]
    attend, unseen = F.scaled_dot_product_attention, torch.full((length,), -torch.inf).index_fill(0, positions, 0)

    def masking(q, k, v, mask, scale):
        return attend(q, k, v, mask + unseen if k.shape[2] == length else mask, scale=scale)

    with mock.patch.object(F, "scaled_dot_product_attention", masking):
        terms_of(manifest, network, other, held_out(other))
    torch.testing.assert_close(logits[-1][:, positions], logits[0])


def test_resolution_adaptation():
    case, expected, atol = RECORDED.case("resolution_adaptation")
    levels, width = case.lvl_embed.shape
    model = manifest_with(*ABSOLUTE, f"scales={case.new_scales}").model
    # This bypasses validation, which accepts only head sizes that suit RoPE.
    model = model.model_copy(update={"heads": 1, "head_size": width})
    had, length = (sum(side**2 for side in scales) for scales in (case.new_scales[:levels], case.new_scales))
    old = {
        "lvl_embed.weight": case.lvl_embed,
        "pos_1LC": torch.ones(1, had, width),
        "blocks.0.cross_attn.q_bias": torch.ones(width),
    }
    grown = convert.adapt_weights(InMemoryWeights(old), model, 0)
    new = read_tensors(grown, grown.meta_tensors)
    close(new["lvl_embed.weight"], expected["lvl_embed"], atol)
    assert new.keys() == old.keys()
    assert (new["pos_1LC"] == 1).sum() == had * width and new["pos_1LC"].shape == (1, length, width)


def test_initial_weights_have_the_published_standard_deviations():
    sizes = ("depth=2", "heads=24", "head_size=8", "tokenizer.vocabulary=16")
    network, base_std = build_network(manifest_with(*sizes, "shared_adaln=true"), "model"), (3 * 192) ** -0.5
    factors = {"head_logits": 0.02, "blocks.1.attn.proj": 0.5, "blocks.1.ffn.fc2": 0.5, "blocks.1.cross_attn.proj": 1}
    for name, factor in factors.items():
        assert network.get_submodule(name).weight.std().item() == pytest.approx(factor * base_std, rel=0.1)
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
