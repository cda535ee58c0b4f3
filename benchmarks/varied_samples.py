"""Samples whose shapes change as a real dataset's do, cut from a recipe's largest sample."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from runner.diffusion.attention import Prompt
from runner.diffusion.encoders.vae import Posterior

_CROPS = ((0, 0), (8, 0), (8, 16))
"""For each bucket, the latent rows and columns that it has fewer than the largest."""
BUCKETS = len(_CROPS)


def varied_samples(largest: Any, count: int) -> Iterator[list[Any]]:
    """Yield `count` samples of each bucket in turn, without end. Every caption and sequence has a random length.

    In one batch out of five, all samples have the same lengths, so that nothing is padded.
    """
    generator = random.Random(0)
    for number, crop in enumerate(itertools.cycle(_CROPS)):
        if number % 5 == 4:
            yield [_cut(largest, crop, generator)] * count
        else:
            yield [_cut(largest, crop, generator) for _ in range(count)]


def _cut(sample: Any, crop: tuple[int, int], generator: random.Random) -> Any:
    def cropped(x: Tensor) -> Tensor:
        return x[..., crop[0] :, crop[1] :] if x.ndim > 2 else x

    def shortened(x: Tensor) -> Tensor:
        return x[: generator.randint(4, len(x))]

    def caption(prompt: Prompt) -> Prompt:
        return prompt._replace(context=shortened(prompt.context))

    match type(sample).__name__:
        case "Utterance":
            return sample._replace(latents=shortened(sample.latents), tokens=shortened(sample.tokens))
        case "TokenSample":
            is_text = sample.source is not None and sample.source.ndim == 1
            ids, source = shortened(sample.ids), shortened(sample.source) if is_text else sample.source
            return sample._replace(ids=ids, is_target=sample.is_target[: len(ids)], source=source)
        case "TokenizedImage":
            return sample._replace(prompts=[*map(caption, sample.prompts)])
        case "HunyuanClip":
            prompts = dict.fromkeys(sample.prompts, caption(sample.prompts[False, False]))
            first_frame = Posterior(*map(cropped, sample.first_frame))
            return sample._replace(latents=cropped(sample.latents), first_frame=first_frame, prompts=prompts)
        case "PyramidClip":
            latents = Posterior(*map(cropped, sample.latents))
            # T5 encodes the empty caption as one token, and torch.compile treats a size of 1 specially.
            empty = sample.prompt._replace(context=sample.prompt.context[:1])
            prompt = generator.choice([caption(sample.prompt), empty])
            return sample._replace(latents=latents, size=latents.mean.shape[2:], prompt=prompt, empty_prompt=empty)
        case "TrainingSample":
            view = {name: cropped(values) for name, values in sample.views[0][0].items()}
            prompt = {name: shortened(x) if name == "prompt_embeds" else x for name, x in sample.prompts[0].items()}
            return sample._replace(views=[[view]], prompts=[prompt], references=[*map(cropped, sample.references)])
    # The multi-view model and the tokenizer train on one shape.
    return sample
