"""Speech recognition with Whisper."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import transformers

from runner.hub.verbosity import quiet_transformers
from runner.hub.whisper import language_code, normalized_words
from runner.plugin import Audio, PretrainedFolder, UserError

_BASE_TOKENS, _TOKENS_PER_SECOND = 8, 14
"""Limit a transcript's length by the clip's duration.

Whisper's own limit is 448 tokens for 30 s. On a short clip of noise it would fill all of them with one repeated word.
"""


class Whisper:
    """A Whisper recognizer.

    The weights are loaded on construction, so that a bad model fails early, and again on the first use after `unload`.
    """

    def __init__(self, folder: PretrainedFolder, language: str, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self._language = language_code(language)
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
        """Split text into normalized words."""
        return normalized_words(text, self._processor.tokenizer, self._language)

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
        with quiet_transformers():
            return self._model.generate(**inputs.to(self._device), num_beams=1, **task, **options).cpu()
