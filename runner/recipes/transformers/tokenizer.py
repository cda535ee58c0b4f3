"""A run's tokenizer, at the revision that the run pinned, with the generation settings that belong to it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import transformers

from runner.plugin import Assets, PinnedRevisions, UserError
from runner.recipes.transformers.chat import ChatTemplate
from runner.recipes.transformers.config import TransformersModel

CHAT = "chat"
"""The asset that says whether a run trained on chats."""


class RunTokenizer:
    """Loads the tokenizer and its companions on first use, so that a run with a full cache loads none."""

    def __init__(self, spec: TransformersModel, assets: Assets) -> None:
        self.spec, self.architecture = spec, spec.architecture()
        self.revisions = PinnedRevisions.of(assets)
        self.folder = spec.folder(self.revisions)
        if self.folder.json() != self.architecture.published:
            raise UserError(
                f"The config.json of {self.folder} has changed since this run began. "
                f"Use the run's own with --set model.revision={self.folder.revision}"
            )

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.folder.load(transformers.AutoTokenizer, trust_remote_code=False)
        # For a folder without tokenizer files, transformers makes up a tokenizer that knows only its special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise UserError(f"{self.folder} has no tokenizer. Save one there with tokenizer.save_pretrained().")
        if getattr(tokenizer, "src_lang", None):
            raise UserError(f"{self.folder} needs language codes, which this recipe cannot set. Use a [script].")
        tokenizer.chat_template = self.spec.chat_template or tokenizer.chat_template
        tokenizer.truncation_side = "right"
        return tokenizer

    @cached_property
    def generation_config(self) -> Any:
        """The published generation settings. The model's config decides a sequence-to-sequence model's start token."""
        if not self.folder.has("generation_config.json"):
            return transformers.GenerationConfig.from_model_config(self.architecture.config)
        generation = self.folder.load(transformers.GenerationConfig)
        start = getattr(self.architecture.config, "decoder_start_token_id", None)
        if self.architecture.task == "seq2seq" and start is not None:
            generation.decoder_start_token_id = start
        return generation

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.stop_ids(chat=False))

    def stop_ids(self, *, chat: bool) -> list[int]:
        """Return the tokens that end a generation. A base model's lack the one that ends a turn of its template."""
        published = self.generation_config.eos_token_id
        ids = [*(published if isinstance(published, list) else [published]), self.tokenizer.eos_token_id]
        return [token for token in dict.fromkeys([*ids, self.chat.end_of_turn if chat else None]) if token is not None]
