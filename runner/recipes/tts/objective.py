"""Flow matching over a masked span, with the optional speaker and adversarial terms.

The generator's phase minimises  L_flow + w_s·L_speaker + λ·L_adversarial  and hands its fake sample on.
The critic's phase then scores that fake beside the real latents, through the generator's hidden states.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from runner.plugin import EMA_NETWORK, MAIN, TOKENS, Draws, LossTerm, MicroBatch, Networks, Objective, PreparedBatch
from runner.recipes.tts import flow
from runner.recipes.tts.config import CRITIC, FlowObjective
from runner.recipes.tts.critic import score_count
from runner.recipes.tts.data import Utterance
from runner.recipes.tts.model import Conditioning

GENERATOR = "generator"
SPEAKER_WEIGHT = 0.1


class Noising(NamedTuple):
    t: Tensor
    noise: Tensor


class Inputs(NamedTuple):
    latents: Tensor
    valid: Tensor
    tokens: Tensor
    token_mask: Tensor
    speaker: Tensor | None
    span: Tensor
    text_kept: Tensor
    speaker_kept: Tensor
    """The row has a vector, and it was not dropped."""
    noising: dict[str, Noising]
    """For "flow"; with a critic also for "fake", "judged" (its features for the generator) and "critic"."""


class SpanInfilling(Objective[Inputs]):
    def __init__(self, spec: FlowObjective, pad_id: int) -> None:
        self._spec, self._pad_id = spec, pad_id
        self.phases: Mapping[str, tuple[str, ...]] = {GENERATOR: (MAIN,)}
        self._calls = {GENERATOR: {MAIN}}
        if spec.adversarial:
            self.phases = {**self.phases, CRITIC: (CRITIC,)}
            self._judge = EMA_NETWORK if spec.adversarial.features == "frozen" else MAIN
            """The network whose hidden states the critic reads."""
            self._calls = {GENERATOR: {MAIN, self._judge, CRITIC}, CRITIC: {self._judge, CRITIC}}

    def calls(self, phase: str) -> set[str]:
        return self._calls[phase]

    def prepare(self, batch: Sequence[Utterance], micro_batch: MicroBatch, draws: Draws) -> PreparedBatch[Inputs]:
        spec = self._spec
        shapes = [row.latents.shape for row in batch]
        lengths = torch.tensor([shape[0] for shape in shapes])
        latents = pad_sequence([row.latents for row in batch], batch_first=True)
        tokens = pad_sequence([row.tokens for row in batch], batch_first=True, padding_value=self._pad_id)
        token_mask = flow.frame_mask(torch.tensor([len(row.tokens) for row in batch]), tokens.shape[1])
        valid = flow.frame_mask(lengths, latents.shape[1])

        fraction = spec.span_min + (spec.span_max - spec.span_min) * draws.uniform("span fraction")
        if spec.whole_row:
            fraction = torch.where(draws.uniform("whole row") < spec.whole_row, 1.0, fraction)
        span = flow.span_mask(lengths, fraction, draws.uniform("span start"), latents.shape[1])
        no_text, no_speaker = flow.dropped(draws.uniform("dropout"), spec.drop_both, spec.drop_text, spec.drop_speaker)
        counts = {"flow": float(span.sum()), TOKENS: float(lengths.sum())}

        speaker, speaker_kept = None, ~no_speaker
        if vectors := [row.speaker for row in batch if row.speaker is not None]:
            speaker = torch.stack(vectors)
            speaker_kept &= speaker.ne(0).any(1)
            counts["speaker"] = float(speaker_kept.sum())

        rotation = int(draws.joint_uniform("time shift") * len(batch))
        stratified = flow.stratified_times(len(batch), draws.joint_uniform("time offset"), rotation)
        times = {"flow": flow.toward_noise(stratified, spec.shift)}
        if spec.adversarial:
            times |= {name: draws.uniform(f"{name} time") for name in ("fake", "judged", "critic")}
            counts |= dict.fromkeys(("adversarial", "critic"), float(score_count(lengths).sum()))
        noising = {
            name: Noising(t, pad_sequence(draws.normal(f"{name} noise", shapes), batch_first=True))
            for name, t in times.items()
        }
        inputs = Inputs(latents, valid, tokens, token_mask, speaker, span, ~no_text, speaker_kept, noising)
        return PreparedBatch(inputs, counts)

    def loss(self, phase: str, networks: Networks, inputs: Inputs, carry: dict[str, Tensor]) -> dict[str, LossTerm]:
        if phase == CRITIC:
            return {"critic": self._critic_term(networks, inputs, carry)}
        generator: Any = networks[MAIN]
        text = generator.encode_text(inputs.tokens, inputs.token_mask)
        terms = self._infilling_terms(generator, text, inputs)
        if self._spec.adversarial:
            terms["adversarial"] = self._adversarial_term(networks, text, inputs, carry)
        return terms

    def _infilling_terms(self, generator: Any, text: Tensor, inputs: Inputs) -> dict[str, LossTerm]:
        latents, valid, span = inputs.latents, inputs.valid, inputs.span
        t, noise = inputs.noising["flow"]
        speaker = None if inputs.speaker is None else inputs.speaker * inputs.speaker_kept[:, None]
        given = Conditioning(text, inputs.token_mask & inputs.text_kept[:, None], speaker)
        context = latents * ~span[..., None]
        velocity, hidden = generator(flow.on_path(noise, latents, t, valid), context, t, span, valid, given)
        terms = {"flow": LossTerm(flow.squared_error(velocity, latents - noise, span))}
        if inputs.speaker is not None:
            error = flow.squared_error(
                generator.predict_speaker(hidden[-1], valid), inputs.speaker, inputs.speaker_kept
            )
            weight = self._spec.speaker_weight
            terms["speaker"] = LossTerm(error, SPEAKER_WEIGHT if weight is None else weight)
        return terms

    def _adversarial_term(self, networks: Networks, text: Tensor, inputs: Inputs, carry: dict[str, Tensor]) -> LossTerm:
        spec = self._spec.adversarial
        assert spec
        valid, given = inputs.valid, Conditioning(text, inputs.token_mask, inputs.speaker)
        t, noise = inputs.noising["fake"]
        x = flow.on_path(noise, inputs.latents, t, valid)
        velocity, _ = networks[MAIN](x, torch.zeros_like(x), t, valid, valid, given)
        fake = x + (1 - t[:, None, None]) * velocity if spec.estimate == "posterior" else noise + velocity
        fake = fake * valid[..., None]

        judge: Any = networks[self._judge]
        if spec.features == "frozen":
            given = given._replace(text=judge.encode_text(inputs.tokens, inputs.token_mask))
        carry.update(fake=fake.detach(), text=given.text.detach())
        scores, scored = networks[CRITIC](_features(judge, fake, inputs.noising["judged"], valid, given), valid)
        return LossTerm(flow.least_squares(scores, 1, scored), spec.weight)

    def _critic_term(self, networks: Networks, inputs: Inputs, carry: dict[str, Tensor]) -> LossTerm:
        def twice(tensor: Tensor) -> Tensor:
            return torch.cat([tensor, tensor])

        # Fake and real go through as one batch.
        speaker = None if inputs.speaker is None else twice(inputs.speaker)
        given, valid = Conditioning(twice(carry["text"]), twice(inputs.token_mask), speaker), twice(inputs.valid)
        both, noising = torch.cat([carry["fake"], inputs.latents]), Noising(*map(twice, inputs.noising["critic"]))
        with torch.no_grad():
            features = _features(networks[self._judge], both, noising, valid, given)
        (fake, real), (scored, _) = (result.chunk(2) for result in networks[CRITIC](features, valid))
        return LossTerm(flow.least_squares(fake, 0, scored) + flow.least_squares(real, 1, scored))


def _features(judge: Any, latents: Tensor, noising: Noising, valid: Tensor, given: Conditioning) -> Tensor:
    """[B, T, K·d]: the hidden states for noised latents that are their own context."""
    x = flow.on_path(noising.noise, latents, noising.t, valid)
    _, hidden = judge(x, x, noising.t, torch.zeros_like(valid), valid, given)
    return judge.all_frames(torch.cat(hidden, -1), valid)
