"""The generator, the critic and the Euler sampler, checked against their equations and invariants."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, STAGE1, STAGE2

from runner.manifest.resolve import resolve, resolve_sampler
from runner.models.meta_device import build_on_meta
from runner.models.random_init import build_network
from runner.plugin import Draws, MicroBatch
from runner.recipes.tts.critic import MaskedGroupNorm, score_count
from runner.recipes.tts.data import Utterance
from runner.recipes.tts.masks import length_mask
from runner.recipes.tts.model import Conditioning
from runner.recipes.tts.sampler import integrate

MODERNBERT = ("model.text.type=modernbert", "model.text.layers=2")


def generator(*sets, manifest=STAGE2):
    network = build_network(resolve(manifest, set_all=sets).manifest, "model")
    if hasattr(network, "speaker_film"):
        torch.nn.init.normal_(network.speaker_film[-1].weight, std=0.05)
    return network


def predict(network, x, t, ids, frames, tokens, speaker, text_kept=True):
    valid, mask = length_mask(torch.tensor(frames), x.shape[1]), length_mask(torch.tensor(tokens), ids.shape[1])
    conditioning = Conditioning(network.encode_text(ids, mask), mask & text_kept, speaker)
    span = valid & (torch.arange(x.shape[1]) > 1)
    return network(x, x * 0.5, t, span, valid, conditioning)


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return torch.randn(2, 9, 64), torch.tensor([0.3, 0.8]), torch.randint(3, 250, (2, 7)), torch.randn(2, 64)


def test_generator_follows_the_equations_written_out_head_by_head(batch):
    x, t, ids, speaker = batch
    network = generator().requires_grad_(False)
    for name, parameter in network.named_parameters():
        if "norm" in name:
            parameter.uniform_(0.5, 1.5)
    got = predict(network, x, t, ids, [9, 9], [7, 7], speaker)

    def rms(v):
        return v / (v.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    def rotated(v):
        angles = torch.arange(9)[:, None] * 10000 ** (-torch.arange(0, 24, 2) / 24)
        return torch.view_as_real(torch.view_as_complex(v.reshape(9, 12, 2)) * torch.exp(1j * angles)).flatten(1)

    z = network.encode_text(ids, torch.ones(2, 7, dtype=torch.bool))[0]
    omega = 1000 * 10000 ** (-torch.arange(32) / 32)
    shared = network.time_mlp(torch.cat([(t[0] * omega).cos(), (t[0] * omega).sin()])).chunk(3)
    film = network.speaker_film(speaker[0]).view(3, 2, 2, 96)
    span = (torch.arange(9) > 1).float()[:, None]
    h = network.input_proj(x[0]) + network.context_proj(x[0] * 0.5) + network.span_proj(span)
    h = h + network.valid_proj(torch.ones(9, 1))
    for number, block in enumerate(network.blocks):
        for sublayer, modulation in enumerate((block.attention_modulation, block.mlp_modulation)):
            shift, scale, gate = (a + modulation.up[i](modulation.down[i](F.silu(a))) for i, a in enumerate(shared))
            gamma, beta = film[number, sublayer]
            w = (rms(h) * (1 + scale) + shift) * (1 + gamma) + beta
            if sublayer:
                h = h + gate.tanh() * block.mlp.w2(F.silu(block.mlp.w1(w)) * block.mlp.w3(w))
                continue
            layer, heads = block.attention, []
            for head in range(4):
                channels = slice(24 * head, 24 * head + 24)
                q = rms(layer.query(w)[:, channels]) * layer.query_norm.weight[head]
                k, text_k = (
                    rms(v[:, channels]) * layer.key_norm.weight[head] for v in (layer.key(w), layer.text_key(z))
                )
                q, k = (rotated(q), rotated(k)) if head < 2 else (q, k)
                weights = (q @ torch.cat([k, text_k]).T / math.sqrt(24)).softmax(-1)
                heads.append(weights @ torch.cat([layer.value(w), layer.text_value(z)])[:, channels])
            h = h + gate.tanh() * layer.out(torch.cat(heads, -1) * layer.gate(w).sigmoid())
        torch.testing.assert_close(got.hidden[number][0], h, atol=1e-4, rtol=1e-4)
    expected = network.output_proj(rms(h) * network.output_norm.weight)
    torch.testing.assert_close(got.velocity[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("text_encoder", [(), MODERNBERT])
def test_a_sample_does_not_depend_on_padding_or_on_the_rest_of_its_batch(batch, text_encoder):
    x, t, ids, speaker = batch
    network = generator(*text_encoder)
    together = predict(network, x, t, ids, [5, 9], [4, 7], speaker).velocity
    alone = predict(network, x[:1, :5], t[:1], ids[:1, :4], [5], [4], speaker[:1]).velocity
    torch.testing.assert_close(together[0, :5], alone[0], atol=1e-5, rtol=1e-5)
    assert not together[0, 5:].any()


def test_our_modernbert_masks_equal_those_of_transformers():
    encoder = generator(*MODERNBERT).text_encoder
    ids, mask = torch.randint(3, 250, (2, 200)), length_mask(torch.tensor([200, 90]), 200)
    theirs = encoder.bert(input_ids=ids, attention_mask=mask).last_hidden_state
    torch.testing.assert_close(encoder(ids, mask)[mask], theirs[mask])


def test_dropped_text_has_no_effect_and_kept_text_has(batch):
    x, t, ids, speaker = batch
    network = generator()
    for kept in (True, False):
        one, other = (predict(network, x, t, i, [9, 9], [7, 7], speaker, kept).velocity for i in (ids, ids + 1))
        assert torch.equal(one, other) != kept


def test_stage_2_begins_as_exactly_the_stage_1_function(batch):
    x, t, ids, speaker = batch
    first, second = generator(manifest=STAGE1), build_network(resolve(STAGE2).manifest, "model")
    missing, unused = second.load_state_dict(first.state_dict(), strict=False)
    assert {name.split(".")[0] for name in missing} == {"speaker_film", "speaker_head"} and not unused
    before, after = (predict(n, x, t, ids, [9, 6], [7, 7], e).velocity for n, e in ((first, None), (second, speaker)))
    assert torch.equal(before, after)


@pytest.mark.parametrize("length", [1, 2, 3, 5, 8, 13])
def test_the_critic_never_sees_padding(length):
    critic = build_network(resolve(STAGE2).manifest, "critic").eval()
    features, lengths = torch.randn(2, 21, 288), torch.tensor([length, 21])
    scores, score_mask = critic(features, length_mask(lengths, 21))
    alone, _ = critic(features[:1, :length], length_mask(lengths[:1], length))
    assert scores.shape == (2, 5)
    assert score_mask.sum(1).tolist() == score_count(lengths).tolist() == [max(1, length // 4), 5]
    torch.testing.assert_close(scores[0][score_mask[0]], alone[0], atol=1e-4, rtol=1e-4)


def test_masked_group_norm_is_group_norm_without_padding():
    norm, x = MaskedGroupNorm(4, 8), torch.randn(3, 8, 6)
    norm.load_state_dict({"weight": torch.randn(8), "bias": torch.randn(8)})
    torch.testing.assert_close(norm(x, torch.ones(3, 1, 6)), F.group_norm(x, 4, norm.weight, norm.bias))


def test_full_manifests_have_the_published_parameter_counts():
    stages = resolve(ROOT / "manifests/full/tts_stage2.toml").stages()
    first, second = (dict(build_on_meta(stage.manifest, "model").named_parameters()) for stage in stages)
    one, two = (sum(parameter.numel() for parameter in stage.values()) for stage in (first, second))
    text = sum(parameter.numel() for name, parameter in first.items() if name.startswith("text_"))
    assert [round(count / 1e6, 1) for count in (one - text, text, two - one)] == [695.8, 204.8, 108.9]
    assert round(two / 1e9, 2) == 1.01 and all(parameter.is_meta for parameter in second.values())
    assert next(build_on_meta(stages[1].manifest, "critic").parameters()).is_meta


def test_fp8_converts_attention_mlps_modulation_and_the_text_encoder_at_full_size():
    manifest = resolve(ROOT / "manifests/full/tts_stage2.toml").manifest
    modules = dict(build_on_meta(manifest, "model").named_modules())
    linear = {name for name, module in modules.items() if isinstance(module, torch.nn.Linear)}
    chosen = {name for name, module in modules.items() if manifest.model.converts_to_fp8(name, module)}
    assert chosen == {name for name in linear if name.startswith(("blocks.", "text_encoder."))}


class Recorder:
    """A fake generator that records its inputs. Its velocity is 1 with the text, plus 10 with the speaker."""

    def __init__(self):
        self.calls = []

    def encode_text(self, ids, mask):
        return ids[..., None].float()

    def __call__(self, x, context, t, span, valid, conditioning):
        self.calls.append((x[0], context, t[0], span[0]))
        return torch.ones_like(x) * (conditioning.text_visible[:, :1] + 10 * conditioning.speaker)[..., None], []


@pytest.mark.parametrize(
    ("inputs", "velocity"),
    [(["guidance=0"], 11), (["guidance=2"], 11 + 2 * 11), (["guidance=2", "speaker_guidance=3"], 11 + 2 * 1 + 3 * 10)],
)
def test_guidance_and_the_audio_prompt(inputs, velocity):
    spec = resolve_sampler(resolve(STAGE2, ["objective.drop_speaker=0.1"]).manifest, ["steps=4", *inputs])
    noise, prompt, network = torch.randn(6, 3), torch.randn(2, 3), Recorder()
    latents = integrate(network, noise, prompt, torch.tensor([0, 2]), torch.ones(1), spec)
    assert torch.equal(latents[:2], prompt)
    torch.testing.assert_close(latents[2:], noise[2:] + velocity)
    assert [float(t) for _, _, t, _ in network.calls] == [0, 0.25, 0.5, 0.75]
    for x, contexts, t, span in network.calls:
        torch.testing.assert_close(x[:2], (1 - t) * noise[:2] + t * prompt)
        assert all(torch.equal(context, F.pad(prompt, (0, 0, 0, 4))) for context in contexts)
        assert span.tolist() == [False] * 2 + [True] * 4


def test_the_sampler_shifts_its_steps_and_scales_its_noise():
    spec = resolve_sampler(resolve(STAGE2).manifest, ["steps=4", "guidance=0", "shift=3", "temperature=0.5"])
    noise, prompt, network = torch.randn(6, 3), torch.randn(2, 3), Recorder()
    latents = integrate(network, noise, prompt, torch.tensor([0, 2]), torch.ones(1), spec)
    torch.testing.assert_close(latents[2:], 0.5 * noise[2:] + 11)
    assert [float(t) for _, _, t, _ in network.calls] == pytest.approx([0, 0.1, 0.25, 0.5])
    torch.testing.assert_close(network.calls[-1][0][:2], 0.25 * noise[:2] + 0.5 * prompt)


def test_the_objective_shifts_the_logits_of_its_timesteps():
    batch = [Utterance(torch.randn(5, 64), torch.tensor([0, 2]), None) for _ in range(8)]
    micro_batch = MicroBatch(0, 1, 0, range(8))

    def logits(*sets):
        manifest = resolve(STAGE1, sets).manifest
        inputs, _ = manifest.objective.build(manifest).prepare(batch, micro_batch, Draws(0, micro_batch))
        return inputs.noising["flow"].t.logit()

    torch.testing.assert_close(logits("objective.shift=4"), logits() - math.log(4))
