"""Flow matching on a masked span, with optional speaker and adversarial losses. t = 0 is noise and t = 1 is data.

Adversarial training makes each step two phases. The generator phase minimizes L_flow + w_s·L_speaker + λ·L_adversarial
and passes on its fake sample. The critic phase then learns to tell that fake from the real latents. The critic never
sees latents directly: it reads the generator's hidden states for them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from runner.diffusion import flow_matching
from runner.plugin import EMA_NETWORK, MAIN, TOKENS, Draws, LossTerm, MicroBatch, Networks, Objective, PreparedBatch
from runner.recipes.tts import losses, masks
from runner.recipes.tts.config import CRITIC, FlowObjective
from runner.recipes.tts.critic import score_count
from runner.recipes.tts.data import Utterance
from runner.recipes.tts.model import Conditioning

GENERATOR = "generator"
DEFAULT_SPEAKER_WEIGHT = 0.1


class NoiseDraw(NamedTuple):
    """The times [B] and the noise [B, T, D] for one forward pass."""

    t: Tensor
    noise: Tensor


class InfillingInputs(NamedTuple):
    """A padded micro-batch with all its random draws. `valid` [B, T] is false on padding frames."""

    latents: Tensor
    valid: Tensor
    tokens: Tensor
    token_mask: Tensor
    speaker: Tensor | None
    span: Tensor
    """Boolean [B, T]: the frames that the model has to generate."""
    text_kept: Tensor
    speaker_kept: Tensor
    """Boolean [B]: the sample has a speaker embedding, and it was not dropped."""
    noising: dict[str, NoiseDraw]
    """The draws for each forward pass, by name.

    "flow" is for the flow-matching loss. Adversarial training adds "fake", which generates the fake sample, and
    "judged" and "critic", which noise the critic's input in the generator phase and in the critic phase.
    """


class SpanInfilling(Objective[InfillingInputs]):
    """Trains the generator to fill in a masked span of latents, given the text and the frames around it."""

    def __init__(self, spec: FlowObjective, pad_id: int, *, compiled: bool) -> None:
        self._spec, self._pad_id = spec, pad_id
        # Compiled attention has one graph for masks whose length is a multiple of 8, and another for the rest.
        self._multiple = 8 if compiled else 1
        self.phases: Mapping[str, tuple[str, ...]] = {GENERATOR: (MAIN,)}
        self._calls = {GENERATOR: {MAIN}}
        if spec.adversarial:
            self.phases = {**self.phases, CRITIC: (CRITIC,)}
            self._feature_network = EMA_NETWORK if spec.adversarial.features == "frozen" else MAIN
            """The name of the network whose hidden states the critic reads."""
            self._calls = {GENERATOR: {MAIN, self._feature_network, CRITIC}, CRITIC: {self._feature_network, CRITIC}}

    def calls(self, phase: str) -> set[str]:
        return self._calls[phase]

    def prepare(
        self, batch: Sequence[Utterance], micro_batch: MicroBatch, draws: Draws
    ) -> PreparedBatch[InfillingInputs]:
        spec = self._spec
        shapes = [utterance.latents.shape for utterance in batch]
        lengths = torch.tensor([shape[0] for shape in shapes])
        latents = self._padded([utterance.latents for utterance in batch])
        tokens = self._padded([utterance.tokens for utterance in batch], self._pad_id)
        token_mask = masks.length_mask(torch.tensor([len(utterance.tokens) for utterance in batch]), tokens.shape[1])
        valid = masks.length_mask(lengths, latents.shape[1])

        fraction = spec.span_min + (spec.span_max - spec.span_min) * draws.uniform("span fraction")
        if spec.whole_row:
            fraction = torch.where(draws.uniform("whole row") < spec.whole_row, 1.0, fraction)
        span = masks.span_mask(lengths, fraction, draws.uniform("span start"), latents.shape[1])
        may_drop = micro_batch.training or spec.drop_in_eval
        rates = (spec.drop_both, spec.drop_text, spec.drop_speaker) if may_drop else (0.0, 0.0, 0.0)
        text_dropped, speaker_dropped = masks.conditioning_dropout(draws.uniform("dropout"), *rates)
        counts = {"flow": float(span.sum()), TOKENS: float(lengths.sum())}

        speaker, speaker_kept = None, ~speaker_dropped
        if embeddings := [utterance.speaker for utterance in batch if utterance.speaker is not None]:
            speaker = torch.stack(embeddings)
            speaker_kept &= speaker.ne(0).any(1)
            counts["speaker"] = float(speaker_kept.sum())

        rotation = int(draws.joint_uniform("time shift") * len(batch))
        stratified = flow_matching.stratified_times(len(batch), draws.joint_uniform("time offset"), rotation)
        times = {"flow": flow_matching.shift_t(stratified, spec.shift)}
        if spec.adversarial:
            times |= {name: draws.uniform(f"{name} time") for name in ("fake", "judged", "critic")}
            counts |= dict.fromkeys(("adversarial", "critic"), float(score_count(lengths).sum()))
        noising = {name: NoiseDraw(t, self._padded(draws.normal(f"{name} noise", shapes))) for name, t in times.items()}
        inputs = InfillingInputs(
            latents, valid, tokens, token_mask, speaker, span, ~text_dropped, speaker_kept, noising
        )
        return PreparedBatch(inputs, counts)

    def loss(
        self, phase: str, networks: Networks, inputs: InfillingInputs, carry: dict[str, Tensor]
    ) -> dict[str, LossTerm]:
        if phase == CRITIC:
            return {"critic": self._critic_term(networks, inputs, carry)}
        generator: Any = networks[MAIN]
        text = generator.encode_text(inputs.tokens, inputs.token_mask)
        terms = self._infilling_terms(generator, text, inputs)
        if self._spec.adversarial:
            terms["adversarial"] = self._adversarial_term(networks, text, inputs, carry)
        return terms

    def _padded(self, rows: list[Tensor], value: int = 0) -> Tensor:
        batch = pad_sequence(rows, batch_first=True, padding_value=value)
        missing = -batch.shape[1] % self._multiple
        return F.pad(batch, (0, 0) * (batch.ndim - 2) + (0, missing), value=value) if missing else batch

    def _infilling_terms(self, generator: Any, text: Tensor, inputs: InfillingInputs) -> dict[str, LossTerm]:
        latents, valid, span = inputs.latents, inputs.valid, inputs.span
        t, noise = inputs.noising["flow"]
        speaker = None if inputs.speaker is None else inputs.speaker * inputs.speaker_kept[:, None]
        conditioning = Conditioning(text, inputs.token_mask & inputs.text_kept[:, None], speaker)
        context = latents * ~span[..., None]
        velocity, hidden = generator(noisy_latents(noise, latents, t, valid), context, t, span, valid, conditioning)
        target = flow_matching.velocity_target(noise, latents)
        terms = {"flow": LossTerm(losses.squared_error(velocity, target, span))}
        if inputs.speaker is not None:
            predicted_speaker = generator.predict_speaker(hidden[-1], valid)
            error = losses.squared_error(predicted_speaker, inputs.speaker, inputs.speaker_kept)
            weight = self._spec.speaker_weight
            terms["speaker"] = LossTerm(error, DEFAULT_SPEAKER_WEIGHT if weight is None else weight)
        return terms

    def _adversarial_term(
        self, networks: Networks, text: Tensor, inputs: InfillingInputs, carry: dict[str, Tensor]
    ) -> LossTerm:
        """Generate a fake sample in one step, store it in `carry`, and return the loss for fooling the critic."""
        spec = self._spec.adversarial
        assert spec
        valid, conditioning = inputs.valid, Conditioning(text, inputs.token_mask, inputs.speaker)
        t, noise = inputs.noising["fake"]
        x = noisy_latents(noise, inputs.latents, t, valid)
        velocity, _ = networks[MAIN](x, torch.zeros_like(x), t, valid, valid, conditioning)
        fake = x + (1 - t[:, None, None]) * velocity if spec.estimate == "posterior" else noise + velocity
        fake = fake * valid[..., None]

        feature_network: Any = networks[self._feature_network]
        if spec.features == "frozen":
            conditioning = conditioning._replace(text=feature_network.encode_text(inputs.tokens, inputs.token_mask))
        carry.update(fake=fake.detach(), text=conditioning.text.detach())
        features = _critic_features(feature_network, fake, inputs.noising["judged"], valid, conditioning)
        scores, score_mask = networks[CRITIC](features, valid)
        return LossTerm(losses.lsgan_loss(scores, 1, score_mask), spec.weight)

    def _critic_term(self, networks: Networks, inputs: InfillingInputs, carry: dict[str, Tensor]) -> LossTerm:
        """Return the critic's loss on the fake sample from the generator phase and on the real latents."""

        def repeat_batch(tensor: Tensor) -> Tensor:
            return torch.cat([tensor, tensor])

        # Fake and real samples are concatenated, so that each network runs only once.
        speaker = None if inputs.speaker is None else repeat_batch(inputs.speaker)
        conditioning = Conditioning(repeat_batch(carry["text"]), repeat_batch(inputs.token_mask), speaker)
        valid = repeat_batch(inputs.valid)
        fake_and_real = torch.cat([carry["fake"], inputs.latents])
        noising = NoiseDraw(*map(repeat_batch, inputs.noising["critic"]))
        with torch.no_grad():
            features = _critic_features(networks[self._feature_network], fake_and_real, noising, valid, conditioning)
        (fake, real), (score_mask, _) = (result.chunk(2) for result in networks[CRITIC](features, valid))
        return LossTerm(losses.lsgan_loss(fake, 0, score_mask) + losses.lsgan_loss(real, 1, score_mask))


def noisy_latents(noise: Tensor, latents: Tensor, t: Tensor, valid: Tensor) -> Tensor:
    """Return the point at time t on the path from noise to latents, [B, T, D], with zeros on padding."""
    return flow_matching.interpolate(noise, latents, t) * valid[..., None]


def _critic_features(
    feature_network: Any, latents: Tensor, noising: NoiseDraw, valid: Tensor, conditioning: Conditioning
) -> Tensor:
    """Return the hidden states of all blocks, [B, T, blocks·width], for noised latents given as their own context."""
    x = noisy_latents(noising.noise, latents, noising.t, valid)
    _, hidden = feature_network(x, x, noising.t, torch.zeros_like(valid), valid, conditioning)
    return feature_network.all_frames(torch.cat(hidden, -1), valid)
