"""Speech recognition with Whisper, and word error counts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.models.whisper.english_normalizer import BasicTextNormalizer
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from runner.plugin import Audio, PretrainedFolder, UserError, suggest

_LANGUAGES_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")
_BASE_TOKENS, _TOKENS_PER_SECOND = 8, 14
"""Limit a transcript's length by the clip's duration.

Whisper's own limit is 448 tokens for 30 s. On a short clip of noise it would fill all of them with one repeated word.
"""


def word_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """Return the word-level edit distance: the minimum number of substitutions, deletions and insertions."""
    distances = list(range(len(hypothesis) + 1))
    for i, word in enumerate(reference, 1):
        previous, distances = distances, [i]
        for j, candidate in enumerate(hypothesis):
            distances.append(min(previous[j] + (word != candidate), previous[j + 1] + 1, distances[-1] + 1))
    return distances[-1]


class Whisper:
    """A Whisper recognizer.

    The weights are loaded on construction, so that a bad model fails early, and again on the first use after `unload`.
    """

    def __init__(self, folder: PretrainedFolder, language: str, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self._language = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
        if self._language not in LANGUAGES:
            raise UserError(
                f'Whisper does not support the language "{language}". {suggest(language, TO_LANGUAGE_CODE)}'
            )
        if (model_type := folder.json().get("model_type")) != "whisper":
            raise UserError(f'{folder} is a "{model_type}" model, not a Whisper one.')
        self._processor = folder.load(transformers.WhisperProcessor)
        self._is_multilingual = getattr(self._model.generation_config, "is_multilingual", False)
        if not self._is_multilingual and self._language != "en":
            raise UserError(f'{folder} supports only English, but the language is "{language}".')

    @cached_property
    def _model(self) -> Any:
        return self._folder.load_model(transformers.WhisperForConditionalGeneration, self._device, dtype=torch.float32)

    def unload(self) -> None:
        """Free the model's weights."""
        vars(self).pop("_model", None)

    def words(self, text: str) -> list[str]:
        """Normalize text with Whisper's normalizer, and split it into words.

        Each digit counts as a word, and so does each character in a language that is written without spaces.
        """
        # The normalizers delete bracketed text, but a speaker reads it aloud, so only the brackets are removed.
        text = re.sub(r"[()\[\]<>]", " ", text)
        if self._language != "en":
            text = BasicTextNormalizer(split_letters=self._language in _LANGUAGES_WITHOUT_SPACES)(text)
        else:
            # Whisper may write spoken digits as 1-2-3 or 1.23. Its normalizer turns "one two three" into 123.
            text = self._processor.tokenizer.normalize(re.sub(r"(?<=\d)-(?=\d)", " ", text))
            text = re.sub(r"(?<=\d)\.(?=\d)", " ", re.sub(r"\bone\b", "1", text))
        return re.findall(r"\d|[^\d\s]+", text)

    def transcribe(self, clips: Sequence[Audio]) -> list[str]:
        """Transcribe clips by greedy decoding. Apart from rounding, a transcript does not depend on the other clips."""
        window = self._processor.feature_extractor.chunk_length
        short = [clip for clip in clips if clip.seconds <= window]
        limits = [_BASE_TOKENS + int(_TOKENS_PER_SECOND * clip.seconds) for clip in short]
        rows = self._generate(short, {}, max_new_tokens=max(limits)) if short else []
        tokens = (row[:limit] for row, limit in zip(rows, limits, strict=True))
        long_form = {"truncation": False, "padding": "longest"}
        token_ids = (
            next(tokens) if clip.seconds <= window else self._generate([clip], long_form, return_timestamps=True)[0]
            for clip in clips
        )
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [self._processor.tokenizer.decode(row, **options).strip() for row in token_ids]

    def _generate(self, clips: Sequence[Audio], padding: dict[str, Any], **options: Any) -> Any:
        extractor = self._processor.feature_extractor
        waveforms = [clip.at(extractor.sampling_rate).numpy() for clip in clips]
        inputs = extractor(
            waveforms, sampling_rate=extractor.sampling_rate, return_attention_mask=True, return_tensors="pt", **padding
        )
        task = {"language": self._language, "task": "transcribe"} if self._is_multilingual else {}
        # transformers warns about its own settings for every batch.
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            return self._model.generate(**inputs.to(self._device), num_beams=1, **task, **options).cpu()
        finally:
            transformers.logging.set_verbosity(verbosity)
