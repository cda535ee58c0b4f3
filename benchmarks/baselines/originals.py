"""A plain loop modeled on each recipe's original code: python -m benchmarks.baselines.originals RECIPE MANIFEST K=V...

It uses runner's networks and losses, and fused AdamW. Like the original, it runs the frozen encoders on the whole batch
at every step, and pads text to its full length. Files are decoded beforehand, as loader processes would do.
"""

from __future__ import annotations

import copy
import itertools
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.parts import CPU, opened_data
from runner.data.prepared import IndexedData
from runner.diffusion.attention import Prompts
from runner.diffusion.clips import as_pixels, first_image
from runner.distributed.sequence import SequenceGroup
from runner.manifest.resolve import resolve
from runner.media.images import read_image
from runner.models.meta_device import swap_data
from runner.models.meta_model import build_meta_models
from runner.models.precision import PrecisionPolicy
from runner.plugin import MAIN, Draws, LossTerm, MicroBatch
from runner.recipes.next_scale.tokenizer.images import centre_square
from runner.recipes.tts import losses
from runner.recipes.tts.model import Conditioning
from runner.recipes.tts.objective import SpanInfilling, noisy_latents

Encoding = Callable[[list[int]], Any]
"""Runs the frozen encoders on these rows. The results equal the cached features, which the step then uses."""


def _text(part: Any, captions: list[str], length: int, *, masked: bool) -> Any:
    ids = part.tokenizer(captions, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    return part.model(ids.input_ids, attention_mask=ids.attention_mask if masked else None)


def _captions(data: IndexedData, rows: list[int]) -> list[str]:
    return [text if isinstance(text := data.index[row]["text"], str) else text[0] for row in rows]


def tts(model: Any, encoder: Any, data: IndexedData) -> Encoding:
    clips = {row: encoder.latents.clip(data.index[row]["audio"]) for row in data.training.tolist()}
    for clip in clips.values():
        encoder.speaker_embeddings.encoder.encode(clip)
    return lambda rows: [encoder.speaker_embeddings.encoder.encode(clips[row]) for row in rows]


def hunyuan(model: Any, encoder: Any, data: IndexedData) -> Encoding:
    def encode(rows: list[int]) -> Any:
        (row,), (caption,), latents = rows, _captions(data, rows), encoder.latents
        first = data.features("latents", row)["latents"][:, :1] / latents.codec.scale
        for_still, for_text = (first_image(latents.codec.decode(first)) for _ in range(2))
        padded = caption + " a" * model.text.max_tokens
        return latents.still(for_still), encoder.text.context(padded, for_text, 4), encoder.text.pooled(caption)

    return encode


def pyramid(model: Any, encoder: Any, data: IndexedData) -> Encoding:
    def encode(rows: list[int]) -> Any:
        captions, (clip,) = _captions(data, rows), encoder.text._clips
        return _text(encoder.text._t5, captions, 128, masked=True), _text(clip, captions, 77, masked=False)

    return encode


def multiview(model: Any, encoder: Any, data: IndexedData) -> Encoding:
    views, clip = encoder.views, encoder.views._image_encoder._model
    videos = {row: [as_pixels(v.frames) for v in views.read(data.index[row])] for row in data.training.tolist()}

    def encode(rows: list[int]) -> Any:
        pixels = torch.stack([view for row in rows for view in videos[row]]).transpose(1, 2)
        images = clip(F.interpolate(pixels[:, 0], clip.config.image_size, mode="bicubic"))
        text = _text(encoder.text._part, _captions(data, rows), 77, masked=False)
        return views.codec._vae.encode(pixels.flatten(0, 1)).latent_dist.sample(), images, text

    return encode


def next_scale(model: Any, encoder: Any, data: IndexedData) -> Encoding:
    tokenizer, rows = encoder.tokens.tokenizer, data.training.tolist()
    images = {row: centre_square(read_image(data.index[row]["image"]), model) for row in rows}

    def encode(rows: list[int]) -> Any:
        tokens = tokenizer.quantizer().tokens(tokenizer.features(torch.stack([images[row] for row in rows])))
        return tokens, _text(encoder.captions.text._part, _captions(data, rows), 77, masked=True)

    return encode


class FivePasses(SpanInfilling):
    """The original TTS step, with five generator passes.

    Each pass encodes the text again, fake and real samples run separately, and spans are drawn on the host.
    """

    def loss(self, phase: str, networks: Any, inputs: Any, carry: dict[str, Tensor]) -> dict[str, LossTerm]:
        generator, critic, valid = networks[MAIN], networks["critic"], inputs.valid

        def forward(x: Tensor, context: Tensor, t: Tensor, span: Tensor) -> Any:
            text = generator.encode_text(inputs.tokens, inputs.token_mask)
            return generator(x, context, t, span, valid, Conditioning(text, inputs.token_mask, inputs.speaker))

        def features(latents: Tensor, draw: str) -> Tensor:
            t, noise = inputs.noising[draw]
            x = noisy_latents(noise, latents, t, valid)
            return torch.cat(forward(x, x, t, torch.zeros_like(valid)).hidden, -1)

        def error(given: Tensor, label: float) -> LossTerm:
            scores, scored = critic(given, valid)
            return LossTerm(losses.lsgan_loss(scores, label, scored))

        if phase == "critic":
            with torch.no_grad():
                fake, real = features(carry["fake"], "critic"), features(inputs.latents, "critic")
            return {"critic": LossTerm(error(fake, 0).sum + error(real, 1).sum)}
        span = torch.zeros_like(valid)
        for row, (length, fraction, place) in enumerate(zip(valid.sum(1), *torch.rand(2, len(valid)), strict=True)):
            size = max(1, int((0.7 + 0.3 * fraction.item()) * length.item()))
            start = int(place.item() * (length - size + 1))
            span[row, start : start + size] = True
        text = generator.encode_text(inputs.tokens, inputs.token_mask)
        terms = self._infilling_terms(generator, text, inputs._replace(span=span))
        t, noise = inputs.noising["fake"]
        x = noisy_latents(noise, inputs.latents, t, valid)
        fake = x + (1 - t[:, None, None]) * forward(x, torch.zeros_like(x), t, valid).velocity
        carry["fake"] = fake.detach()
        return {**terms, "adversarial": error(features(fake, "judged"), 1)}


def _padded(inputs: Any, length: int) -> Any:
    if isinstance(inputs, list):
        return [_padded(call, length) for call in inputs]
    if not hasattr(inputs, "prompts"):
        return inputs
    context, mask, pooled = inputs.prompts
    mask, missing = torch.ones(context.shape[:2], dtype=torch.bool) if mask is None else mask, length - context.shape[1]
    return inputs._replace(prompts=Prompts(F.pad(context, (0, 0, 0, missing)), F.pad(mask, (0, missing)), pooled))


def main(recipe: str, path: str, *settings: str) -> None:
    manifest: Any = resolve(path, settings).manifest
    model, size = manifest.model, manifest.train.micro_batch
    data, dataset = opened_data(manifest, Path(manifest.data.uri).parent)
    rows = {row: dataset[row] for row in data.training.tolist()}
    # All rows of a batch have the same shape, but their lengths may differ.
    pools = [
        [row for group in groups for row in data.training[group.start : group.stop].tolist()]
        for _, groups in itertools.groupby(data.groups, lambda group: group.bucket[:3])
    ]
    with torch.no_grad():
        encode = globals()[recipe](model, model.data_module(manifest.data, {}, CPU), data)
    meta_models = build_meta_models(
        manifest.model_copy(update={"ema": None}), PrecisionPolicy("fp32", False, CPU), SequenceGroup()
    )
    if manifest.train.compile:
        meta_models[MAIN].compile(dynamic=not model.static_shapes)
    networks = {name: meta_model.network for name, meta_model in meta_models.items()}
    for parameter in (parameter for network in networks.values() for parameter in network.parameters()):
        swap_data(parameter, 0.02 * torch.randn(parameter.shape))
    trained: dict[str, Any] = {
        name: [p for p in network.parameters() if p.requires_grad] for name, network in networks.items()
    }
    optimizers = {name: torch.optim.AdamW(parameters, 1e-4, fused=True) for name, parameters in trained.items()}
    ema = copy.deepcopy(trained[MAIN]) if manifest.ema else []
    objective = (
        FivePasses(manifest.objective, 1, compiled=False) if recipe == "tts" else manifest.objective.build(manifest)
    )
    text_length = model.text.max_tokens + (144 if recipe == "hunyuan" else 0)

    for step in itertools.count():
        chosen, micro_batch = (
            random.sample(random.choices(pools, [*map(len, pools)])[0], size),
            MicroBatch(step, 10**7, 0, range(size)),
        )
        with torch.no_grad():
            encode(chosen)
        inputs, counts = objective.prepare(
            [rows[row] for row in chosen], micro_batch, Draws(manifest.seed, micro_batch)
        )
        inputs, carry, phase_losses = _padded(inputs, text_length), dict[str, Tensor](), []
        for phase, (name,) in objective.phases.items():
            terms = objective.loss(phase, networks, inputs, carry).items()
            loss: Any = sum(
                term.weight * term.sum / (counts[key] or 1) for key, term in terms if isinstance(term, LossTerm)
            )
            loss.backward(inputs=trained[name])
            phase_losses.append(loss.item())
        for name, optimizer in optimizers.items():
            torch.nn.utils.clip_grad_norm_(trained[name], 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        if ema:
            with torch.no_grad():
                torch._foreach_lerp_(ema, trained[MAIN], 0.01)
        print(f"step {step + 1} loss {phase_losses[0]:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
