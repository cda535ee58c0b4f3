"""The next-scale transformer's encoders and dataset.

Images are tokenized by a published tokenizer, or by the one that an earlier stage trained.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from runner.diffusion.attention import Prompt
from runner.diffusion.captions import CAPTION_BATCH_SIZE, dummy_prompt, precomputed_embedding, truncation_message
from runner.diffusion.clips import encoding_batch_size
from runner.diffusion.data import CaptionedDataModule, CaptionedDataset
from runner.diffusion.encoders.prompt_encoder import BatchedPromptEncoder
from runner.hub.weights import mismatches
from runner.plugin import (
    Assets,
    BatchEncoder,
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
from runner.recipes.next_scale.tokenizer.quantizer import CONVOLUTIONS, QuantizerWeights


class TokenizedImage(NamedTuple):
    """One training sample."""

    tokens: Tensor
    """The tokens of all scales, coarsest first."""
    prompts: list[Prompt]
    """One for each of the image's captions."""
    empty_prompt: Prompt
    codes: QuantizerWeights
    """The quantizer's weights, which teacher forcing needs. All samples share them."""


def dummy_image(model: NextScaleModel) -> TokenizedImage:
    """Return an all-zero sample with the longest prompt."""
    prompt, width, vocabulary = dummy_prompt(model.text), model.tokenizer.code_width, model.tokenizer.vocabulary
    shapes = ((vocabulary, width), (CONVOLUTIONS, width, width, 3, 3), (CONVOLUTIONS, width))
    tokens = torch.zeros(model.ends[-1], dtype=torch.int32)
    return TokenizedImage(tokens, [prompt], prompt, QuantizerWeights(*map(torch.zeros, shapes)))


class ImageTokenEncoder(BatchEncoder[Tensor]):
    """Caches an image's tokens. If the stage that trains the tokenizer has not run yet, it only validates the files."""

    def __init__(self, model: NextScaleModel, assets: Assets, revisions: PinnedRevisions, device: torch.device) -> None:
        self._model, self._device, self.reads = model, device, (model.reads,)
        self._trained = FrozenEncoderCopy.all_of(assets).get(TOKENIZER)
        self._published: WeightSource | None = None
        self._weights_identity = self._trained.checksum if self._trained else None
        if model.tokenizer.pretrained:
            self._published, self._weights_identity = read_tokenizer(model.tokenizer, revisions)
        source_keys = ("pretrained", "revision", "file")
        sizes = [value for key, value in model.tokenizer.dump().items() if key not in source_keys]
        self.identity = ["tokens 1", self._weights_identity, sizes, model.scales, model.zoom, model.resample]
        self.fixed_shape, self.batch_size = (
            SampleShape(model.pixels, model.pixels),
            encoding_batch_size(model.pixels**2),
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The frozen tokenizer, loaded on first use."""
        weights = InMemoryWeights(safetensors.torch.load(self._trained.read())) if self._trained else self._published
        assert weights
        with torch.device("meta"):
            tokenizer = Tokenizer(self._model.tokenizer, self._model.scales)
        if problems := mismatches(tokenizer.state_dict(), weights.meta_tensors):
            source = self._model.tokenizer.pretrained
            raise UserError(f"The weights of {source} do not match [model.tokenizer]:\n{problems}")
        tokenizer.load_state_dict(read_tensors(weights, weights.meta_tensors), assign=True)
        return tokenizer.to(self._device).requires_grad_(False)

    def load(self, row: Row) -> LoadedRow[Tensor]:
        """Return the image's pixels, or the precomputed output of the tokenizer's encoder."""
        value = centre_square(read_image(row["image"]), self._model) if "image" in row else self._read_features(row)
        return LoadedRow(value, SampleShape(self._model.pixels, self._model.pixels))

    def encode_batch(self, batch: Sequence[LoadedRow[Tensor]]) -> list[tuple[Features, SampleShape]]:
        if self._weights_identity is None:
            return [({}, shape) for _, shape in batch]
        stacked = torch.stack([value for value, _ in batch]) if len(batch) > 1 else batch[0].value[None]
        stacked = stacked.to(self._device)
        features = self.tokenizer.features(stacked) if self.reads == ("image",) else stacked
        all_tokens = self.tokenizer.quantizer().tokens(features).int().cpu()
        return [({"tokens": tokens}, shape) for tokens, (_, shape) in zip(all_tokens, batch, strict=True)]

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"codes": lambda: self.tokenizer.codes()._asdict()} if self._weights_identity else {}

    def _read_features(self, row: Row) -> Tensor:
        features, side = read_array(row["features"]), self._model.scales[-1]
        expected = [self._model.tokenizer.code_width, side, side]
        if list(features.shape) not in (expected, [1, *expected]):
            raise Unreadable(f"holds features of {list(features.shape)}, not of {expected}")
        return features.view(expected)


class MultiCaptionEncoder(BatchEncoder[list[str] | Prompt]):
    """Caches the embeddings of a row's N-th caption as the features `context N` and `pooled N`.

    If the row has precomputed embeddings, they replace all its captions.
    """

    fixed_shape, batch_size = SampleShape(), CAPTION_BATCH_SIZE

    def __init__(self, model: NextScaleModel, text: BatchedPromptEncoder) -> None:
        self._spec, self.text = model.text, text
        self.reads = ("text", "text_features") if model.stored_text else ("text",)
        self.identity = ["captions 1", text.context_identity, text.pooled_identity]
        self.truncations = (truncation_message(text.context_limit), truncation_message(text.pooled_limit))

    def embed(self, caption: str) -> Prompt:
        """Return both embeddings of one caption."""
        return Prompt(*self.text.context_and_pooled_batch([caption])[0])

    def load(self, row: Row) -> LoadedRow[list[str] | Prompt]:
        if "text_features" not in row:
            return LoadedRow([*dict.fromkeys(row["text"])])
        arrays = read_arrays(row["text_features"])
        context = precomputed_embedding(arrays, "encoder_hidden_states", "attn_mask", self._spec.width)
        return LoadedRow(Prompt(context, precomputed_embedding(arrays, "pooled_embed", None, self._spec.pooled_width)))

    def encode_batch(self, batch: Sequence[LoadedRow[list[str] | Prompt]]) -> list[tuple[Features, SampleShape]]:
        prompt_of, truncation_of, text = {}, {}, self.text
        if captions := [*dict.fromkeys(caption for value, _ in batch if isinstance(value, list) for caption in value)]:
            embeddings = text.context_and_pooled_batch(captions)
            truncated = zip(text.truncates_context(captions), text.truncates_pooled(captions), strict=True)
            for caption, pair, (in_context, in_pooled) in zip(captions, embeddings, truncated, strict=True):
                prompt_of[caption] = Prompt(*pair)
                # The number of the message in `truncations`, or 0 for none.
                truncation_of[caption] = 1 if in_context else 2 * in_pooled
        results = []
        for value, _ in batch:
            if isinstance(value, list):
                prompts = [prompt_of[caption] for caption in value]
                truncation = min(filter(None, (truncation_of[caption] for caption in value)), default=0)
            else:
                prompts, truncation = [value], 0
            features = {
                f"{key} {n}": tensor for n, prompt in enumerate(prompts) for key, tensor in prompt._asdict().items()
            }
            results.append((features, SampleShape(truncated=truncation)))
        return results

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {"empty": lambda: self.embed("")._asdict()}


class NextScaleDataModule(CaptionedDataModule):
    """Caches each row's image tokens and caption embeddings."""

    def __init__(self, model: NextScaleModel, assets: Assets, device: torch.device) -> None:
        super().__init__(model.text, assets, device)
        self.tokens = ImageTokenEncoder(model, assets, self.revisions, device)
        self.captions = MultiCaptionEncoder(model, self.text)
        self.encoders = {"tokens": self.tokens, "captions": self.captions}

    def dataset(self, data: PreparedData, stats: DatasetStats) -> NextScaleDataset:
        return NextScaleDataset(data, self.assets)


class NextScaleDataset(CaptionedDataset):
    """Assembles a `TokenizedImage` from a row's cached features."""

    def __init__(self, data: PreparedData, assets: Assets) -> None:
        super().__init__(data, assets)
        self._empty_prompt = Prompt(**data.variant("captions", "empty"))
        self._codes = QuantizerWeights(**data.variant("tokens", "codes"))

    def __getitem__(self, row: int) -> TokenizedImage:
        text = self._data.features("captions", row)
        prompts = [Prompt(text[f"context {n}"], text[f"pooled {n}"]) for n in range(len(text) // 2)]
        return TokenizedImage(self._data.features("tokens", row)["tokens"], prompts, self._empty_prompt, self._codes)

    def sampler_input(self, row: int) -> tuple[Prompt, Prompt]:
        return self[row].prompts[0], self._empty_prompt
