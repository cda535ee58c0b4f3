"""Renders chats with a tokenizer's own template, and finds the tokens of the assistant's turns.

Few templates mark those turns, and some render a turn differently once another follows it. So a turn is located in the
rendered chat by rendering it again with that turn's text replaced, and comparing the two.
"""

from __future__ import annotations

import bisect
import os
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import jinja2

from runner.plugin import Unreadable, UserError

Message = dict[str, Any]

_MARKER = "\U000f0000"
"""A private-use character, which stands in for a turn's text."""
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def parse_messages(cell: Any) -> list[Message]:
    """Return a row's messages, each with a `role` and a text as `content`. ShareGPT's `from` and `value` work too."""
    if not (isinstance(cell, list) and cell and all(isinstance(entry, dict) for entry in cell)):
        raise Unreadable('has messages that are not a list of objects with "role" and "content"')
    messages = []
    for number, entry in enumerate(cell, 1):
        # Parquet and Arrow give every message the fields that any message has.
        message = {key: value for key, value in entry.items() if value is not None}
        role = str(message.get("role", message.pop("from", ""))).lower()
        content = message.get("content", message.pop("value", "" if "tool_calls" in message else None))
        if (role := _SHAREGPT_ROLES.get(role, role)) not in _ROLES:
            raise Unreadable(f'has the role "{role}" in message {number}; expected one of {", ".join(_ROLES)}')
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise Unreadable(f'has no text as "content" in message {number}')
        messages.append(message | {"role": role, "content": content})
    return messages


class ChatTemplate:
    """A tokenizer's chat template. `eos_ids` are the tokens at which the model's generation stops."""

    def __init__(self, tokenizer: Any, eos_ids: Collection[int]) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                f"{tokenizer.name_or_path} has no chat template. Use an instruction-tuned model, give a template as "
                "model.chat_template, or use the columns prompt and completion."
            )
        self._tokenizer, self._eos_ids = tokenizer, eos_ids

    def prompt_ids(self, messages: Sequence[Message], tools: Any = None) -> list[int]:
        """Return the tokens after which the assistant's reply begins."""
        return self._tokenize(self._render(messages, tools, as_prompt=True)).input_ids

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that ends an assistant's turn, if the template writes one."""
        turns = [("user", "?"), ("assistant", _MARKER), ("user", _MARKER)]
        try:
            parts = self._render([{"role": role, "content": text} for role, text in turns], None).split(_MARKER)
        except Unreadable as error:
            raise UserError(f"A chat of three plain turns {error}.") from error
        if len(parts) < 3:
            raise UserError("The chat template leaves out the text of some turns. Check model.chat_template.")
        added = self._tokenizer.added_tokens_decoder
        between = self._tokenize(parts[1]).input_ids
        return next((token for token in between if token in added and added[token].content.strip()), None)

    def encode(self, messages: list[Message], tools: Any, max_tokens: int) -> tuple[list[int], list[bool]]:
        """Return the chat's tokens, and which of the first `max_tokens` the assistant writes.

        Those are its turns without their headers, each with the token that ends it. A turn with `weight` 0 has none.
        """
        encoded = self._tokenize(text := self._render(messages, tools))
        if "offset_mapping" not in encoded:
            raise UserError(f"Chats need a tokenizer.json, which {self._tokenizer.name_or_path} lacks.")
        ids, token_ends = encoded.input_ids, [end for _, end in encoded.offset_mapping]
        is_target, stops = [False] * len(ids), {*self._eos_ids, self.end_of_turn}
        for number, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            start, end = self._span(text, messages, tools, number)
            first = bisect.bisect_right(token_ends, start)
            if first >= max_tokens:
                break
            after = bisect.bisect_left(token_ends, end) + 1 if end > start else first
            is_last = number == len(messages) - 1
            # Tool calls lie between the text and the end of the turn.
            following = range(after, len(ids) if self.end_of_turn is not None or is_last else after)
            stop = next((position + 1 for position in following if ids[position] in stops), None)
            if stop is None and is_last and self._tokenizer.eos_token_id is not None:
                ids, is_target, stop = [*ids, self._tokenizer.eos_token_id], [*is_target, False], len(ids) + 1
            stop = stop or after
            is_target[first:stop] = [True] * (stop - first)
        return ids, is_target

    def _span(self, text: str, messages: list[Message], tools: Any, number: int) -> tuple[int, int]:
        """Return where in `text` the assistant starts to write this turn, and where the turn's content ends."""
        marked = self._render(
            [*messages[:number], messages[number] | {"content": _MARKER}, *messages[number + 1 :]], tools
        )
        prompt = self._render(messages[:number], tools, as_prompt=True) if number else None
        follows_prompt = prompt is not None and text.startswith(prompt)
        if marked == text and not follows_prompt:
            raise Unreadable(f"has a message, number {number + 1}, that the chat template leaves out")
        start = len(prompt or "") if follows_prompt else _common_length(text, marked)
        return start, max(start, len(text) - _common_length(text[::-1], marked[::-1]))

    def _render(self, messages: Sequence[Message], tools: Any, *, as_prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tools=tools or None, add_generation_prompt=as_prompt, tokenize=False
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja: {error}") from error
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise Unreadable(f"is refused by the chat template: {str(error).rstrip('.')}") from error

    def _tokenize(self, text: str) -> Any:
        # The template writes the special tokens itself.
        offsets = {"return_offsets_mapping": True} if self._tokenizer.is_fast else {}
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **offsets)


def _common_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  These are texts, not paths.
