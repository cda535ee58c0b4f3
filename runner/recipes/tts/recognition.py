"""Speech recognition with Whisper, and the word errors of a transcript."""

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

_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")
_FEWEST_TOKENS, _TOKENS_A_SECOND = 8, 14
"""Whisper's own limit is 448 tokens for 30 s. On a short clip of noise it would repeat a word that often."""


def word_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """The edit distance: the fewest substitutions, deletions and insertions that turn one into the other."""
    distances = list(range(len(hypothesis) + 1))
    for number, word in enumerate(reference, 1):
        above, distances = distances, [number]
        for place, heard in enumerate(hypothesis):
            distances.append(min(above[place] + (word != heard), above[place + 1] + 1, distances[-1] + 1))
    return distances[-1]


class Whisper:
    """Loads its weights at once, so that a bad model fails early, and again on the first use after `unload`."""

    def __init__(self, folder: PretrainedFolder, language: str, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self._language = TO_LANGUAGE_CODE.get(language.lower(), language.lower())
        if self._language not in LANGUAGES:
            raise UserError(f'Whisper knows no language "{language}". {suggest(language, TO_LANGUAGE_CODE)}')
        if (kind := folder.json().get("model_type")) != "whisper":
            raise UserError(f'{folder} is a "{kind}" model, not a Whisper one.')
        self._processor = folder.load(transformers.WhisperProcessor)
        self._is_multilingual = getattr(self._model.generation_config, "is_multilingual", False)
        if not self._is_multilingual and self._language != "en":
            raise UserError(f'{folder} knows only English, but the language is "{language}".')

    @cached_property
    def _model(self) -> Any:
        return self._folder.load_model(transformers.WhisperForConditionalGeneration, self._device, dtype=torch.float32)

    def unload(self) -> None:
        vars(self).pop("_model", None)

    def words(self, text: str) -> list[str]:
        """After Whisper's text normalizer. A digit counts as a word, as does a character of a script without spaces."""
        # The normalizers drop what stands in brackets, but a text's reader says it.
        text = re.sub(r"[()\[\]<>]", " ", text)
        if self._language != "en":
            text = BasicTextNormalizer(split_letters=self._language in _WITHOUT_SPACES)(text)
        else:
            # Whisper may write spoken digits as 1-2-3 or 1.23. Its normalizer makes 123 of "one two three".
            text = self._processor.tokenizer.normalize(re.sub(r"(?<=\d)-(?=\d)", " ", text))
            text = re.sub(r"(?<=\d)\.(?=\d)", " ", re.sub(r"\bone\b", "1", text))
        return re.findall(r"\d|[^\d\s]+", text)

    def transcribe(self, clips: Sequence[Audio]) -> list[str]:
        """By greedy decoding. A transcript does not depend on the other clips, beyond rounding."""
        window = self._processor.feature_extractor.chunk_length
        short = [clip for clip in clips if clip.seconds <= window]
        limits = [_FEWEST_TOKENS + int(_TOKENS_A_SECOND * clip.seconds) for clip in short]
        rows = self._generate(short, {}, max_new_tokens=max(limits)) if short else []
        tokens = (row[:limit] for row, limit in zip(rows, limits, strict=True))
        whole = {"truncation": False, "padding": "longest"}
        found = (
            next(tokens) if clip.seconds <= window else self._generate([clip], whole, return_timestamps=True)[0]
            for clip in clips
        )
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [self._processor.tokenizer.decode(row, **options).strip() for row in found]

    def _generate(self, clips: Sequence[Audio], padding: dict[str, Any], **options: Any) -> Any:
        extractor = self._processor.feature_extractor
        waves = [clip.at(extractor.sampling_rate).numpy() for clip in clips]
        inputs = extractor(
            waves, sampling_rate=extractor.sampling_rate, return_attention_mask=True, return_tensors="pt", **padding
        )
        task = {"language": self._language, "task": "transcribe"} if self._is_multilingual else {}
        # transformers warns about its own settings for every batch.
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            return self._model.generate(**inputs.to(self._device), num_beams=1, **task, **options).cpu()
        finally:
            transformers.logging.set_verbosity(verbosity)
