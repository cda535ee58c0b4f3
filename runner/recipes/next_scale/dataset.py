"""From rows to tokens and prompts. The tokenizer is a published one, or the one that an earlier stage trained."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from runner.data.index import Row
from runner.data.interfaces import Assets, Encoder, Features, Measures, RowEncoder, Survey, Unreadable
from runner.data.media.arrays import read_array, read_arrays
from runner.data.media.pictures import read_picture
from runner.data.pretrained import Pins
from runner.data.samples import Samples
from runner.errors import UserError
from runner.recipes.next_scale.model_specs import TOKENIZER, NextScaleModel
from runner.recipes.next_scale.pictures import centre_square
from runner.recipes.next_scale.published import read_tokenizer
from runner.recipes.next_scale.quantizer import CONVOLUTIONS, Codes
from runner.recipes.next_scale.tokenizer import Tokenizer
from runner.train.weights.kept import Kept
from runner.train.weights.sources import InMemory, Source, read_whole
from runner.train.weights.start import mismatches
from runner.vision.attention import Prompt
from runner.vision.datasets import CaptionedRows, stored_text


class Picture(NamedTuple):
    tokens: Tensor
    prompts: list[Prompt]
    """One for each of its captions."""
    empty: Prompt
    codes: Codes


def blank_picture(model: NextScaleModel) -> Picture:
    prompt = Prompt(torch.zeros(model.text.max_tokens, model.text.width), torch.zeros(model.text.pooled_width))
    width, vocabulary = model.tokenizer.code_width, model.tokenizer.vocabulary
    shapes = ((vocabulary, width), (CONVOLUTIONS, width, width, 3, 3), (CONVOLUTIONS, width))
    return Picture(torch.zeros(model.ends[-1], dtype=torch.int32), [prompt], prompt, Codes(*map(torch.zeros, shapes)))


class Tokens(Encoder):
    """Before its tokenizer's stage has run, it only checks the files."""

    def __init__(self, model: NextScaleModel, assets: Assets, pins: Pins, device: torch.device) -> None:
        self._model, self._device, self.reads = model, device, (model.reads,)
        self._kept = Kept.all_of(assets).get(TOKENIZER)
        self._published: Source | None = None
        self.weights_identity = self._kept.checksum if self._kept else None
        if model.tokenizer.pretrained:
            self._published, self.weights_identity = read_tokenizer(model.tokenizer, pins)
        sizes = [
            value for key, value in model.tokenizer.dump().items() if key not in ("pretrained", "revision", "file")
        ]
        self.identity = ["tokens 1", self.weights_identity, sizes, model.scales, model.zoom, model.resample]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        weights = InMemory(safetensors.torch.load(self._kept.read())) if self._kept else self._published
        assert weights
        with torch.device("meta"):
            tokenizer = Tokenizer(self._model.tokenizer, self._model.scales)
        if mistakes := mismatches(tokenizer.state_dict(), weights.outlines):
            raise UserError(
                f"The weights of {self._model.tokenizer.pretrained} do not fit [model.tokenizer]:\n{mistakes}"
            )
        tokenizer.load_state_dict(read_whole(weights, weights.outlines), assign=True)
        return tokenizer.to(self._device).requires_grad_(False)

    def encode(self, row: Row) -> tuple[Features, Measures]:
        model, measures = self._model, Measures(self._model.pixels, self._model.pixels)
        given = centre_square(read_picture(row["image"]), model) if "image" in row else self._stored(row)
        if self.weights_identity is None:
            return {}, measures
        given = given[None].to(self._device)
        features = self.tokenizer.features(given) if "image" in row else given
        return {"tokens": self.tokenizer.quantizer().tokens(features)[0].int()}, measures

    def _stored(self, row: Row) -> Tensor:
        features, side = read_array(row["features"]), self._model.scales[-1]
        if list(features.shape) not in ((expected := [self._model.tokenizer.code_width, side, side]), [1, *expected]):
            raise Unreadable(f"holds features of {list(features.shape)}, not of {expected}")
        return features.view(expected)

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"codes": lambda: self.tokenizer.codes()._asdict()} if self.weights_identity else {}


class Captions(Encoder):
    """Each of a row's captions gives `context N` and `pooled N`. Stored features stand for all of them."""

    def __init__(self, model: NextScaleModel, pins: Pins, device: torch.device) -> None:
        self._spec, self._text = model.text, model.text.build(pins, device)
        self.reads = ("text", "text_features") if model.stored_text else ("text",)
        self.identity = ["captions 1", self._text.context_identity, self._text.pooled_identity]

    def prompt(self, caption: str) -> Prompt:
        return Prompt(self._text.context(caption), self._text.pooled(caption))

    def encode(self, row: Row) -> tuple[Features, Measures]:
        if "text_features" in row:
            arrays = read_arrays(row["text_features"])
            context = stored_text(arrays, "encoder_hidden_states", "attn_mask", self._spec.width)
            prompts = [Prompt(context, stored_text(arrays, "pooled_embed", None, self._spec.pooled_width))]
        else:
            prompts = [self.prompt(caption) for caption in dict.fromkeys(row["text"])]
        return {f"{key} {n}": values for n, p in enumerate(prompts) for key, values in p._asdict().items()}, Measures()

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"empty": lambda: self.prompt("")._asdict()}


class PictureEncoder(RowEncoder):
    def __init__(self, model: NextScaleModel, assets: Assets, device: torch.device) -> None:
        pins = Pins.of(assets)
        self.tokens, self.captions = Tokens(model, assets, pins, device), Captions(model, pins, device)
        self.encoders = {"tokens": self.tokens, "captions": self.captions}
        self._assets = pins.added_to(assets)

    def dataset(self, samples: Samples, survey: Survey) -> Pictures:
        return Pictures(samples, self._assets)


class Pictures(CaptionedRows):
    def __init__(self, samples: Samples, assets: Assets) -> None:
        super().__init__(samples, assets)
        self._constants = (Prompt(**samples.variant("captions", "empty")), Codes(**samples.variant("tokens", "codes")))

    def __getitem__(self, row: int) -> Picture:
        text = self._samples.features("captions", row)
        prompts = [Prompt(text[f"context {n}"], text[f"pooled {n}"]) for n in range(len(text) // 2)]
        return Picture(self._samples.features("tokens", row)["tokens"], prompts, *self._constants)

    def for_sampler(self, row: int) -> Any:
        return self[row].prompts[0], self._constants[0]
