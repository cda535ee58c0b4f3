"""The recipe's data pipeline: one encoder for the model's task, and a dataset of its tokens."""

from __future__ import annotations

import itertools
from collections import Counter

import torch

from runner.plugin import (
    CACHED,
    Assets,
    DataModule,
    Dataset,
    DatasetStats,
    DataSource,
    Example,
    GeneratedOutput,
    PreparedData,
)
from runner.recipes.transformers.architecture import Architecture
from runner.recipes.transformers.config import TransformersModel
from runner.recipes.transformers.samples import TokenSample
from runner.recipes.transformers.speech import SpeechEncoder, padded_spectrogram
from runner.recipes.transformers.text import TextEncoder
from runner.recipes.transformers.tokenizer import CHAT, RunTokenizer

_ROWS_LOOKED_AT = 256


class TokenDataModule(DataModule):
    def __init__(self, spec: TransformersModel, data: DataSource, assets: Assets) -> None:
        self._run, self._assets = RunTokenizer(spec, assets), assets
        is_speech = self._run.architecture.task == "speech"
        self._encoder = SpeechEncoder(self._run) if is_speech else TextEncoder(self._run, data.columns)
        self.encoders = {"tokens": self._encoder}

    def dataset(self, data: PreparedData, stats: DatasetStats) -> Dataset:
        return TokenDataset(data, self._run, self._encoder, self._assets)


class TokenDataset(Dataset):
    def __init__(
        self, data: PreparedData, run: RunTokenizer, encoder: TextEncoder | SpeechEncoder, assets: Assets
    ) -> None:
        self._data, self._run, self._encoder, self._architecture = data, run, encoder, run.architecture
        self.assets, self.notes = run.revisions.added_to(assets), _describe(run.architecture)
        if isinstance(encoder, SpeechEncoder):
            self.notes.append(f'Whisper is trained to transcribe the language "{encoder.whisper.language}".')
            return
        rows = data.usable(data.training[:: max(1, len(data.training) // _ROWS_LOOKED_AT)].tolist())
        forms = Counter(" and ".join(encoder.form_of(data.index[row])) for row in rows)
        self.assets[CHAT] = "messages" in forms
        self.notes.append(f"The rows are read as {', or as '.join(form for form, _ in forms.most_common())}.")

    def __getitem__(self, row: int) -> TokenSample:
        sample = TokenSample.from_features(features := self._data.features("tokens", row))
        if "mel" in features:
            return sample._replace(source=padded_spectrogram(features["mel"], self._architecture))
        return sample

    def examples(self, count: int) -> list[Example]:
        rows = self._data.held_out if len(self._data.held_out) else self._data.training
        return [self.example(row) for row in itertools.islice(self._data.usable(map(int, rows)), count)]

    def example(self, row: int) -> Example:
        if isinstance(self._encoder, SpeechEncoder):
            return self._data.index.label(row), {CACHED: self._data.index[row]["audio"]}
        return self._encoder.example(self._data.index[row])

    def preview(self, row: int) -> tuple[str, GeneratedOutput]:
        """Show a row as the decoder reads it, with the tokens that are trained on in ⟦brackets⟧."""
        sample, parts = TokenSample.from_features(self._data.features("tokens", row)), []
        pairs = zip(sample.ids.tolist(), sample.is_target.tolist(), strict=True)
        for is_target, run in itertools.groupby(pairs, lambda pair: pair[1]):
            text = self._run.tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
            parts.append(f"⟦{text}⟧" if is_target else text)
        if sample.source is not None:
            parts.insert(0, f"{self._run.tokenizer.decode(sample.source, clean_up_tokenization_spaces=False)}\n")
        return self._data.index.label(row), GeneratedOutput(".txt", "".join(parts).encode())


def _describe(architecture: Architecture) -> list[str]:
    notes = [f"The config's {key} is turned off." for key in architecture.turned_off]
    if architecture.task == "causal" and architecture.spec.packing == "auto":
        reason = architecture.packing_conflict
        notes.append(f"Samples are padded, since the model {reason}." if reason else "Samples are packed.")
    return notes


def largest_sample(architecture: Architecture) -> TokenSample:
    """Return a sample of `model.max_tokens` tokens, all of which are targets."""
    ids, source = torch.zeros(architecture.max_tokens, dtype=torch.long), None
    if architecture.task == "speech":
        source = padded_spectrogram(torch.zeros(architecture.config.num_mel_bins, 1), architecture)
    elif architecture.task == "seq2seq":
        source = ids
    return TokenSample(ids, torch.arange(len(ids)) > 0, source)
