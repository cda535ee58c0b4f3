"""Whisper's language codes and text normalization, and counting word errors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from runner.errors import UserError, suggest

_LANGUAGES_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")


def language_code(language: str) -> str:
    """Return Whisper's code for a language's name or code. Raise `UserError` if it has none."""
    if (code := TO_LANGUAGE_CODE.get(language.lower(), language.lower())) not in LANGUAGES:
        raise UserError(f'Whisper does not support the language "{language}". {suggest(language, TO_LANGUAGE_CODE)}')
    return code


def normalized_words(text: str, tokenizer: Any, language: str) -> list[str]:
    """Normalize text with Whisper's normalizer for this language code, and split it into words.

    Each digit counts as a word, and so does each character in a language that is written without spaces.
    """
    # The normalizers delete bracketed text, but a speaker reads it aloud, so only the brackets are removed.
    text = re.sub(r"[()\[\]<>]", " ", text)
    if language != "en":
        text = BasicTextNormalizer(split_letters=language in _LANGUAGES_WITHOUT_SPACES)(text)
    else:
        # `save_pretrained` leaves out the table of British and American spellings.
        normalizer = EnglishTextNormalizer(tokenizer.english_spelling_normalizer or {})
        # Whisper may write spoken digits as 1-2-3 or 1.23. Its normalizer turns "one two three" into 123.
        text = normalizer(re.sub(r"(?<=\d)-(?=\d)", " ", text))
        text = re.sub(r"(?<=\d)\.(?=\d)", " ", re.sub(r"\bone\b", "1", text))
    return re.findall(r"\d|[^\d\s]+", text)


def word_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """Return the word-level edit distance: the minimum number of substitutions, deletions and insertions."""
    distances = list(range(len(hypothesis) + 1))
    for i, word in enumerate(reference, 1):
        previous, distances = distances, [i]
        for j, candidate in enumerate(hypothesis):
            distances.append(min(previous[j] + (word != candidate), previous[j + 1] + 1, distances[-1] + 1))
    return distances[-1]
