"""From rows to tokens and prompts. The tokenizer is a published one, or the one that an earlier stage trained."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from runner.diffusion.attention import Prompt
from runner.diffusion.clips import clips_in_a_batch
from runner.diffusion.data import CAPTIONS_IN_A_BATCH, CaptionedRows, stored_text, text_cut_at
from runner.diffusion.encoders.batching import batched
from runner.hub.weights import mismatches
from runner.plugin import (
    Assets,
    BatchEncoder,
    DataModule,
    DatasetStats,
    Features,
    FrozenEncoderCopy,
    InMemoryWeights,
    LoadedRow,
    PinnedRevisions,
    PreparedData,
    Row,
    SampleShape,
    Unreadable,
    UserError,
    WeightSource,
    read_array,
    read_arrays,
    read_image,
    read_tensors,
)
from runner.recipes.next_scale.config import TOKENIZER, NextScaleModel
from runner.recipes.next_scale.convert import read_tokenizer
from runner.recipes.next_scale.tokenizer.images import centre_square
from runner.recipes.next_scale.tokenizer.model import Tokenizer
from runner.recipes.next_scale.tokenizer.quantizer import CONVOLUTIONS, Codes


class TokenizedImage(NamedTuple):
    tokens: Tensor
    prompts: list[Prompt]
    """One for each of its captions."""
    empty: Prompt
    codes: Codes


def blank_image(model: NextScaleModel) -> TokenizedImage:
    prompt = Prompt(torch.zeros(model.text.max_tokens, model.text.width), torch.zeros(model.text.pooled_width))
    width, vocabulary = model.tokenizer.code_width, model.tokenizer.vocabulary
    shapes = ((vocabulary, width), (CONVOLUTIONS, width, width, 3, 3), (CONVOLUTIONS, width))
    return TokenizedImage(
        torch.zeros(model.ends[-1], dtype=torch.int32), [prompt], prompt, Codes(*map(torch.zeros, shapes))
    )


class Tokens(BatchEncoder[Tensor]):
    """Before its tokenizer's stage has run, it only checks the files."""

    def __init__(self, model: NextScaleModel, assets: Assets, revisions: PinnedRevisions, device: torch.device) -> None:
        self._model, self._device, self.reads = model, device, (model.reads,)
        self._kept = FrozenEncoderCopy.all_of(assets).get(TOKENIZER)
        self._published: WeightSource | None = None
        self.weights_identity = self._kept.checksum if self._kept else None
        if model.tokenizer.pretrained:
            self._published, self.weights_identity = read_tokenizer(model.tokenizer, revisions)
        sizes = [
            value for key, value in model.tokenizer.dump().items() if key not in ("pretrained", "revision", "file")
        ]
        self.identity = ["tokens 1", self.weights_identity, sizes, model.scales, model.zoom, model.resample]
        self.fixed_shape, self.batch_size = SampleShape(model.pixels, model.pixels), clips_in_a_batch(model.pixels**2)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        weights = InMemoryWeights(safetensors.torch.load(self._kept.read())) if self._kept else self._published
        assert weights
        with torch.device("meta"):
            tokenizer = Tokenizer(self._model.tokenizer, self._model.scales)
        if mistakes := mismatches(tokenizer.state_dict(), weights.meta_tensors):
            raise UserError(
                f"The weights of {self._model.tokenizer.pretrained} do not fit [model.tokenizer]:\n{mistakes}"
            )
        tokenizer.load_state_dict(read_tensors(weights, weights.meta_tensors), assign=True)
        return tokenizer.to(self._device).requires_grad_(False)

    def load(self, row: Row) -> LoadedRow[Tensor]:
        given = centre_square(read_image(row["image"]), self._model) if "image" in row else self._stored(row)
        return LoadedRow(given, SampleShape(self._model.pixels, self._model.pixels))

    def encode_batch(self, batch: Sequence[LoadedRow[Tensor]]) -> list[tuple[Features, SampleShape]]:
        if self.weights_identity is None:
            return [({}, sample_shape) for _, sample_shape in batch]
        given = (torch.stack([value for value, _ in batch]) if len(batch) > 1 else batch[0].value[None]).to(
            self._device
        )
        features = self.tokenizer.features(given) if self.reads == ("image",) else given
        tokens = self.tokenizer.quantizer().tokens(features).int().cpu()
        return [({"tokens": own}, sample_shape) for own, (_, sample_shape) in zip(tokens, batch, strict=True)]

    def _stored(self, row: Row) -> Tensor:
        features, side = read_array(row["features"]), self._model.scales[-1]
        if list(features.shape) not in ((expected := [self._model.tokenizer.code_width, side, side]), [1, *expected]):
            raise Unreadable(f"holds features of {list(features.shape)}, not of {expected}")
        return features.view(expected)

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"codes": lambda: self.tokenizer.codes()._asdict()} if self.weights_identity else {}


class Captions(BatchEncoder[list[str] | Prompt]):
    """Each of a row's captions gives `context N` and `pooled N`. Stored features stand for all of them."""

    fixed_shape, batch_size = SampleShape(), CAPTIONS_IN_A_BATCH

    def __init__(self, model: NextScaleModel, revisions: PinnedRevisions, device: torch.device) -> None:
        self._spec, self.text = model.text, batched(model.text.build(revisions, device))
        self.reads = ("text", "text_features") if model.stored_text else ("text",)
        self.identity = ["captions 1", self.text.context_identity, self.text.pooled_identity]
        self.truncations = (text_cut_at(self.text.context_limit), text_cut_at(self.text.pooled_limit))

    def prompt(self, caption: str) -> Prompt:
        return Prompt(*self.text.both_batch([caption])[0])

    def load(self, row: Row) -> LoadedRow[list[str] | Prompt]:
        if "text_features" not in row:
            return LoadedRow([*dict.fromkeys(row["text"])])
        arrays = read_arrays(row["text_features"])
        context = stored_text(arrays, "encoder_hidden_states", "attn_mask", self._spec.width)
        return LoadedRow(Prompt(context, stored_text(arrays, "pooled_embed", None, self._spec.pooled_width)))

    def encode_batch(self, batch: Sequence[LoadedRow[list[str] | Prompt]]) -> list[tuple[Features, SampleShape]]:
        prompts, cuts = {}, {}
        if captions := [*dict.fromkeys(text for value, _ in batch if isinstance(value, list) for text in value)]:
            each = (self.text.both_batch(captions), self.text.cuts_context(captions), self.text.cuts_pooled(captions))
            for caption, both, in_context, in_pooled in zip(captions, *each, strict=True):
                prompts[caption], cuts[caption] = Prompt(*both), 1 if in_context else 2 * in_pooled
        found = []
        for value, _ in batch:
            own, texts = ([prompts[text] for text in value], value) if isinstance(value, list) else ([value], [])
            features = {
                f"{key} {n}": values for n, prompt in enumerate(own) for key, values in prompt._asdict().items()
            }
            found.append((features, SampleShape(truncated=min(filter(None, map(cuts.get, texts)), default=0))))
        return found

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"empty": lambda: self.prompt("")._asdict()}


class NextScaleDataModule(DataModule):
    def __init__(self, model: NextScaleModel, assets: Assets, device: torch.device) -> None:
        revisions = PinnedRevisions.of(assets)
        self.tokens, self.captions = Tokens(model, assets, revisions, device), Captions(model, revisions, device)
        self.encoders = {"tokens": self.tokens, "captions": self.captions}
        self._assets = revisions.added_to(assets)

    def dataset(self, samples: PreparedData, stats: DatasetStats) -> NextScaleDataset:
        return NextScaleDataset(samples, self._assets)


class NextScaleDataset(CaptionedRows):
    def __init__(self, samples: PreparedData, assets: Assets) -> None:
        super().__init__(samples, assets)
        self._constants = (Prompt(**samples.variant("captions", "empty")), Codes(**samples.variant("tokens", "codes")))

    def __getitem__(self, row: int) -> TokenizedImage:
        text = self._samples.features("captions", row)
        prompts = [Prompt(text[f"context {n}"], text[f"pooled {n}"]) for n in range(len(text) // 2)]
        return TokenizedImage(self._samples.features("tokens", row)["tokens"], prompts, *self._constants)

    def for_sampler(self, row: int) -> Any:
        return self[row].prompts[0], self._constants[0]
