"""Guided Euler sampling, with an optional audio prompt to continue."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.data.interfaces import Assets, Skipped, Unreadable
from runner.errors import UserError, suggest
from runner.recipes.tts.dataset import SpeechEncoder
from runner.recipes.tts.encoders import Clip
from runner.recipes.tts.generator import Conditioning
from runner.recipes.tts.model_spec import TTSModel
from runner.recipes.tts.sampler_spec import EulerSampler
from runner.recipes.tts.survey import Scale
from runner.recipes.tts.tokens import normalized
from runner.storage import Location
from runner.train.draws import normal
from runner.train.interfaces import Sample

T = TypeVar("T")


def guidance_branches(guidance: float, speaker_guidance: float | None) -> list[tuple[bool, bool, float]]:
    """(with text, with speaker, weight) of each prediction in the guided velocity.

    v = v_full + g·(v_full - v_null), or with speaker guidance v_full + g·(v_text - v_null) + g_s·(v_full - v_text).
    """
    if speaker_guidance is None:
        branches = [(True, True, 1 + guidance), (False, False, -guidance)]
    else:
        on_text = guidance - speaker_guidance
        branches = [(True, True, 1 + speaker_guidance), (True, False, on_text), (False, False, -guidance)]
    return [branch for branch in branches if branch[2]]


def integrate(
    generator: Any, noise: Tensor, prompt: Tensor, tokens: Tensor, speaker: Tensor | None, spec: EulerSampler
) -> Tensor:
    """From noise [T, D] to latents [T, D] whose first frames are the prompt [P, D]. P may be 0."""
    branches = guidance_branches(spec.guidance, spec.speaker_guidance)
    with_text, with_speaker, weights = (torch.tensor(c, device=noise.device) for c in zip(*branches, strict=True))
    rows, frames = len(branches), len(noise)
    mask = torch.ones_like(tokens[None], dtype=torch.bool)
    text = generator.encode_text(tokens[None], mask).expand(rows, -1, -1)
    given = Conditioning(text, mask & with_text[:, None], None if speaker is None else speaker * with_speaker[:, None])
    context = F.pad(prompt, (0, 0, 0, frames - len(prompt)))
    span = torch.arange(frames, device=noise.device) >= len(prompt)
    spans, contexts = span.expand(rows, -1), context.expand(rows, -1, -1)

    x = noise
    for step in range(spec.steps):
        t = step / spec.steps
        # Training shows the frames outside the span noised like the others, so they stay on their path here.
        x = torch.where(span[:, None], x, noise.lerp(context, t))
        times = noise.new_full((rows,), t)
        velocity, _ = generator(x.expand(rows, -1, -1), contexts, times, spans, torch.ones_like(spans), given)
        x = x + (weights[:, None, None] * velocity).sum(0) / spec.steps
    return torch.where(span[:, None], x, context)


class Speech:
    def __init__(self, spec: EulerSampler, model: TTSModel, assets: Assets, device: torch.device) -> None:
        self._spec, self._model, self._assets, self._device = spec, model, assets, device
        self._encoder = SpeechEncoder(model, assets, device)
        self._scale = Scale(assets.get("latent_scale"))
        self._prompt = torch.zeros(0, model.codec.size)
        if spec.audio:
            self._prompt = self._scale.apply(self._encode(spec.audio, self._encoder.latents.codec.encode))
        self._speaker, self._speaker_note = self._choose_speaker()

    def check(self, prompt: str) -> None:
        self._plan(prompt)

    def generate(self, network: torch.nn.Module, prompt: str, noise_key: tuple[int, ...]) -> Sample:
        tokens, frames = self._plan(prompt)
        noise = normal((frames, self._model.codec.size), noise_key)
        given = (noise, self._prompt, torch.tensor(tokens))
        noise, context, ids = (tensor.to(self._device) for tensor in given)
        speaker = None if self._speaker is None else self._speaker.to(self._device)
        latents = integrate(network, noise, context, ids, speaker, self._spec)
        return self._encoder.latents.codec.decode(self._scale.undo(latents.cpu()))._replace(note=self._speaker_note)

    def _plan(self, prompt: str) -> tuple[list[int], int]:
        """The tokens and the number of frames, audio prompt included."""
        spec, model, lengths = self._spec, self._model, self._assets["lengths"]
        if not prompt.strip():
            raise UserError("A prompt is empty.")
        tokens = self._encoder.tokens.tokenize(f"{spec.audio_text or ''} {prompt}")
        if len(tokens) > model.text.max_tokens:
            limit = f"model.text.max_tokens = {model.text.max_tokens}"
            raise UserError(f'"{prompt[:40]}" has {len(tokens)} tokens, but {limit}. Split it into shorter prompts.')
        frame_rate = self._encoder.latents.codec.frame_rate
        estimate = lengths["per_token"] * len(self._encoder.tokens.tokenize(prompt))
        new = spec.seconds * frame_rate if spec.seconds else lengths["by_text"].get(normalized(prompt), estimate)
        if len(self._prompt) + new > model.max_frames + 0.5:
            seconds, most = (len(self._prompt) + new) / frame_rate, model.max_frames / frame_rate
            raise UserError(
                f'"{prompt[:40]}" would last {seconds:.1f} s, and this model was trained on at most {most:.1f} s. '
                "Shorten it, or set the input seconds."
            )
        return tokens, len(self._prompt) + max(1, round(new))

    def _choose_speaker(self) -> tuple[Tensor | None, str]:
        spec, encoder = self._spec, self._encoder.voice
        if encoder is None or self._model.speaker is None:
            return None, ""
        same_file = self._model.speaker.encoder.reads == self._model.codec.reads
        if voice := spec.voice or (spec.audio if spec.speaker is None and same_file else None):
            vector = self._encode(voice, encoder.encoder.encode)
            if vector is None:
                raise UserError(f"{voice} gives no speaker vector: it is shorter than the encoder's min_seconds.")
            return Scale(self._assets.get("vector_scale")).apply(vector), f"voice of {Location.of(voice).name}"
        speakers = self._assets["speakers"]
        if spec.speaker is None and not speakers:
            return torch.zeros(self._model.speaker.encoder.size), "no speaker"
        name = normalized(spec.speaker or next(iter(speakers)))
        if name not in speakers:
            raise UserError(f'The training data has no speaker "{name}". {suggest(name, speakers)}')
        return torch.tensor(speakers[name]), f"speaker {name}"

    def _encode(self, uri: str, encode: Callable[[Clip], T]) -> T:
        file = Location.of(uri)
        if not file.exists():
            raise UserError(f"{file} does not exist.")
        try:
            with torch.no_grad():
                return encode(self._encoder.latents.clip(file))
        except Unreadable as reason:
            raise UserError(f"{file} {reason}.") from reason
        except Skipped as reason:
            raise UserError(f"{file} is {reason}.") from reason
