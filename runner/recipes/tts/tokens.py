"""Text normalization and tokenization. Every token sequence starts with a begin token and ends with an end token."""

import unicodedata
from collections.abc import Callable

from runner.hub.revisions import fetch
from runner.plugin import PinnedRevisions, PretrainedFolder, UserError
from runner.recipes.tts.encoders.config import TextEncoderSpec

_BEGIN, _END, _FIRST_BYTE = 0, 2, 3


def normalize_text(text: str) -> str:
    """Apply Unicode NFC normalization and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def build_tokenizer(spec: TextEncoderSpec, revisions: PinnedRevisions) -> Callable[[str], list[int]]:
    """Return a function from text to token ids. It does not truncate to `max_tokens`."""
    if spec.tokenizer is None:
        return lambda text: [_BEGIN, *(_FIRST_BYTE + b for b in normalize_text(text).encode(errors="replace")), _END]

    from transformers import AutoTokenizer

    revision = revisions.pin(spec.tokenizer, spec.tokenizer_revision, "tokenizer.json")
    if not fetch(spec.tokenizer, revision, "tokenizer.json").is_file():
        raise UserError(f"model.text.tokenizer: {spec.tokenizer} holds no tokenizer.json.")
    tokenizer = PretrainedFolder(spec.tokenizer, revision).load(AutoTokenizer)
    begin = tokenizer.cls_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if begin is None or end is None:
        raise UserError(f"model.text.tokenizer: {spec.tokenizer} lacks a begin or an end token.")
    if len(tokenizer) > spec.vocabulary:
        raise UserError(
            f"model.text.vocabulary is {spec.vocabulary}, but {spec.tokenizer} has {len(tokenizer)} tokens."
        )
    return lambda text: [begin, *tokenizer.encode(normalize_text(text), add_special_tokens=False, verbose=False), end]
