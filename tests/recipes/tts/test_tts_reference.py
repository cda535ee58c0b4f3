"""Compares our objective with values recorded from the original implementation, with every random draw fixed."""

import pytest
import torch
from helpers import STAGE1
from recorded import Recorded, settings
from torch import nn

from runner.diffusion import flow_matching
from runner.distributed.world import World
from runner.hub.weights import ChainedWeights
from runner.manifest.resolve import resolve
from runner.models.meta_model import build_meta_models
from runner.models.precision import PrecisionPolicy
from runner.parallel.ddp import DDPEngine
from runner.plugin import EMA_NETWORK, MicroBatch, ObjectiveSpec, OptimizerSpec, ScheduleSpec
from runner.plugin.config.manifest import Network
from runner.recipes.tts import losses, masks
from runner.recipes.tts.data import Utterance
from runner.train.model_set import ModelSet
from runner.train.optimizer import Optimizer
from runner.train.step_status import StepStatus

SINGLE_PROCESS = World(torch.device("cpu"))
REFERENCE = Recorded("tts_flow")
CHECKED = set()

# The recorded cases assume these values, but do not state them.
SPAN_MIN, SPAN_MAX = 0.7, 1.0
DROPOUT = {"drop_both": 0.1, "drop_text": 0.1, "drop_speaker": 0.0}
FP8_SKIP = ["in_proj", "out_proj", "cond_proj", "span_mask_proj", "valid_audio_proj", "*.mamba.*"]
FP8_SKIP += ["cond_module.*", "speaker_film_adapter.*", "speaker_reg_head.*", "reference_proj.*"]


def cases(section):
    CHECKED.add(section)
    return pytest.mark.parametrize(
        ("given", "expected"), [(c["inputs"], c["expected"]) for c in REFERENCE[section]["cases"]]
    )


def close(got, expected, tolerance=REFERENCE["tolerance"]):
    torch.testing.assert_close(torch.as_tensor(got).double(), torch.tensor(expected, dtype=torch.float64), **tolerance)


class FixedDraws:
    def __init__(self, given):
        rows = len(given["lengths"])
        self.values = {
            "span fraction": [(fraction - SPAN_MIN) / (SPAN_MAX - SPAN_MIN) for fraction in given["fraction"]],
            "span start": given["start_uniform"],
            "dropout": given.get("drop_uniform", [1.0] * rows),
            "time offset": given["offset"],
            "time shift": (given["shift"] + 0.5) / rows,
            "flow noise": given["x0"],
        }
        for ours, time, noise in (
            ("fake", "t_gen", "x0_gen"),
            ("judged", "t_feat_gen", "noise_feat_gen"),
            ("critic", "t_feat_disc", "noise_feat_disc"),
        ):
            self.values |= {f"{ours} time": given.get(time), f"{ours} noise": given.get(noise)}

    def uniform(self, name):
        return torch.tensor(self.values[name])

    def joint_uniform(self, name):
        return self.values[name]

    def normal(self, name, shapes):
        return [torch.tensor(row)[: shape[0]] for row, shape in zip(self.values[name], shapes, strict=True)]


def prepared(given, **options):
    spec = ObjectiveSpec.of("tts_flow", **options)
    assert dict(spec).items() >= {"span_min": SPAN_MIN, "span_max": SPAN_MAX, **DROPOUT}.items()
    objective = spec.build(resolve(STAGE1).manifest)
    speakers = torch.tensor(given["speaker_emb"]) if "speaker_emb" in given else [None] * len(given["lengths"])
    rows = zip(given["latents"], given["lengths"], speakers, strict=True)
    batch = [Utterance(torch.tensor(row)[:length], torch.tensor([0, 2]), speaker) for row, length, speaker in rows]
    return objective, *objective.prepare(batch, MicroBatch(0, 1, 0, range(len(batch))), FixedDraws(given))


def means(terms, counts):
    found = {name: term.sum / (counts[name] or 1) for name, term in terms.items()}
    return found, sum(terms[name].weight * mean for name, mean in found.items())


class Stub:
    def encode_text(self, ids, mask):
        return ids[..., None].float()


@cases("t_sampler")
def test_times(given, expected):
    close(flow_matching.stratified_times(given["batch_size"], given["offset"], given["shift"]), expected["t"])


@cases("span_mask")
def test_spans(given, expected):
    lengths, fraction, start = (torch.tensor(given[key]) for key in ("lengths", "fraction", "start_uniform"))
    spans = [row.nonzero().flatten().tolist() for row in masks.span_mask(lengths, fraction, start, int(lengths.max()))]
    assert spans == [
        list(range(s, s + n)) for s, n in zip(expected["span_start"], expected["span_length"], strict=True)
    ]


@cases("flow_loss")
def test_flow_loss(given, expected):
    velocity, seen = torch.tensor(given["v_pred"], requires_grad=True), {}

    class Constant(Stub):
        def __call__(self, x, context, t, span, valid, conditioning):
            seen.update(x=x, context=context, t=t, span=span, conditioning=conditioning)
            return velocity, [x]

        def predict_speaker(self, hidden, valid):
            return torch.tensor(given["speaker_pred"])

    objective, inputs, counts = prepared(given, speaker_weight=given.get("speaker_aux_weight"))
    mean_losses, total = means(objective.loss("generator", {"model": Constant()}, inputs, {}), counts)
    total.backward()

    close(seen["t"], expected["t"])
    assert seen["span"].int().tolist() == expected["span_mask"]
    close(seen["x"], expected["model_input"])
    close(seen["context"], expected["cond"])
    span = seen["span"]
    close((inputs.latents - inputs.noising["flow"].noise)[span], torch.tensor(expected["target"])[span].tolist())
    assert (~seen["conditioning"].text_visible.any(1)).int().tolist() == expected["drop_text"]
    close(mean_losses["flow"], expected["fm_loss"])
    close(total, expected["total_loss"])
    close(velocity.grad, expected["grad_v_pred"])
    if "speaker_emb" in given:
        kept = 1 - torch.tensor(expected["drop_speaker"])
        assert torch.equal(seen["conditioning"].speaker, torch.tensor(given["speaker_emb"]) * kept[:, None])
        close(mean_losses["speaker"], expected["speaker_aux_loss"])


@pytest.mark.parametrize("features", ["live", "frozen"])
@pytest.mark.parametrize("estimate", ["posterior", "noise_plus_velocity"])
@cases("adversarial_step")
def test_adversarial_step(given, expected, estimate, features):
    class Toy(Stub):
        def __init__(self, p):
            self.p = p

        def __call__(self, x, context, t, span, valid, conditioning):
            p = self.p
            first = torch.tanh(p[0] * x + p[1] * context + p[2] * t[:, None, None] + p[3] * span[..., None])
            second = first + p[4] * x
            return p[5] * second, [first, second]

        def all_frames(self, hidden, valid):
            return hidden

    p, w = torch.tensor(given["p"], requires_grad=True), torch.tensor(given["w"], requires_grad=True)
    networks = {"model": Toy(p), EMA_NETWORK: Toy(p.detach()), "critic": lambda hidden, valid: (hidden @ w, valid)}
    adversarial = {"weight": given["adv_lambda"], "estimate": estimate, "features": features}
    objective, inputs, counts = prepared(given, adversarial=adversarial)
    # The toy critic scores every frame, where ours scores one in four.
    counts |= dict.fromkeys(("adversarial", "critic"), sum(given["lengths"]))
    carry, expected = {}, expected[estimate]
    mean_losses, total = means(objective.loss("generator", networks, inputs, carry), counts)
    _, critic_loss = means(objective.loss("critic", networks, inputs, carry), counts)

    close(carry["fake"], expected["x1_hat"])
    close(mean_losses["flow"], expected["fm_loss"])
    close(mean_losses["adversarial"], expected["gen_adv_loss"])
    close(total, expected["total_loss"])
    close(critic_loss, expected["disc_loss"])
    close(torch.autograd.grad(total, p)[0], expected[f"grad_p_{features}_features"])
    to_generator, to_critic = torch.autograd.grad(critic_loss, (p, w), allow_unused=True)
    assert to_generator is None
    close(to_critic, expected["grad_w"])


@cases("lsgan")
def test_lsgan_loss(given, expected):
    fake, real = torch.tensor(given["fake_score"]), torch.tensor(given["real_score"])
    valid = torch.ones_like(fake, dtype=torch.bool)
    close(losses.lsgan_loss(fake, 1, valid) / valid.sum(), expected["gen_adv_loss"])
    close((losses.lsgan_loss(fake, 0, valid) + losses.lsgan_loss(real, 1, valid)) / valid.sum(), expected["disc_loss"])


@cases("ema")
def test_ema(given, expected, toy, monkeypatch):
    def build(spec):
        network = nn.Module()
        network.weight = nn.Parameter(torch.tensor(given["ema_param"]))
        network.register_buffer("buffer", torch.tensor(given["ema_buffer"]))
        return network

    manifest = resolve(toy, [f"ema.decay={given['decay']}", "ema.warmup=false"]).manifest
    monkeypatch.setattr(type(manifest.model), "build", build)
    monkeypatch.setattr(type(manifest.model), "repeated_blocks", lambda spec, network: [])
    precision = PrecisionPolicy.choose(manifest.precision, SINGLE_PROCESS.device)
    meta_models = build_meta_models(manifest, precision, SINGLE_PROCESS.sequence)
    networks = ModelSet(
        manifest=manifest, meta_models=meta_models, frozen_weights=ChainedWeights(), world=SINGLE_PROCESS
    )
    live, average = networks.modules["model"], networks.modules[EMA_NETWORK]
    average.weight.copy_(torch.tensor(given["ema_param"]))
    for done, (weight, buffer) in enumerate(zip(given["param_per_step"], given["buffer_per_step"], strict=True)):
        live.load_state_dict({"weight": torch.tensor(weight), "buffer": torch.tensor(buffer)})
        networks.ema.update(done, StepStatus(torch.tensor(0.0), torch.tensor(1.0), {}))
        close(average.weight, expected["ema_param_per_step"][done])
    close(average.buffer, expected["ema_buffer"])


@cases("fp8_filter")
def test_fp8_filter(given, expected):
    model = resolve(STAGE1, settings("model", {"fp8_skip": FP8_SKIP})).manifest.model
    layer = {"linear": nn.Linear, "embedding": nn.Embedding}[given["kind"]]
    module = layer(given["in_features"], given["out_features"], device="meta")
    assert model.converts_to_fp8(given["name"], module) is expected


@cases("schedule")
def test_schedule(given, expected):
    first, *others = given["base_lr"]
    groups = {f"g{n}": {"match": [f"g{n}"], "lr": lr} for n, lr in enumerate(others)}
    spec = Network(
        optimizer=OptimizerSpec.of("adamw", lr=first, groups=groups),
        schedule=ScheduleSpec.of("cosine", warmup_steps=given["warmup_steps"]),
    )
    network = nn.ParameterDict({name: torch.zeros(1) for name in ("ungrouped", *groups)})
    optimizer = Optimizer("model", spec, DDPEngine(network, SINGLE_PROCESS), {name: name for name in network})
    rates = [list(optimizer.rates(done, given["max_steps"]).values()) for done in given["completed_steps"]]
    close(torch.tensor(rates, dtype=torch.float64), expected["lr"], REFERENCE["schedule"]["tolerance"])


def test_no_section_is_left_out():
    assert REFERENCE.keys() - {"tolerance"} == CHECKED
