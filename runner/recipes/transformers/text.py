"""Tokenizes rows of plain text, of a prompt and a completion, or of messages."""

from __future__ import annotations

from collections.abc import Collection

from runner.plugin import CACHED, Encoder, Example, Features, Row, SampleShape, Skipped, Unreadable, UserError
from runner.recipes.transformers.chat import parse_messages
from runner.recipes.transformers.samples import token_features
from runner.recipes.transformers.tokenizer import RunTokenizer

_FORMS = (("messages",), ("prompt", "completion"), ("text",))
_EXAMPLE_CHARACTERS = 40


class TextEncoder(Encoder):
    """Tokenizes a row in the first form that it has. Forms whose roles are `named` in `data.columns` come first."""

    reads = ("messages", "tools", "prompt", "completion", "text")
    fixed_shape = SampleShape()

    def __init__(self, run: RunTokenizer, named: Collection[str]) -> None:
        self._run, self._max_tokens = run, run.architecture.max_tokens
        self._is_causal = run.architecture.task == "causal"
        forms = _FORMS if self._is_causal else _FORMS[1:2]
        self._forms = sorted(forms, key=lambda form: set(form).isdisjoint(named))
        self.identity = ["text 1", run.folder.identity, self._max_tokens, run.spec.chat_template, self._forms]
        if "decoder_start_token_id" in run.spec.config:
            self.identity.append(run.spec.config["decoder_start_token_id"])
        self.truncations = [f"The text of {{rows}} is cut at model.max_tokens = {self._max_tokens}"]

    def form_of(self, row: Row) -> tuple[str, ...]:
        """Return the roles that the row is read from."""
        if form := next((form for form in self._forms if all(role in row for role in form)), None):
            return form
        expected = ", or ".join(" with ".join(f'"{role}"' for role in form) for form in self._forms)
        raise Unreadable(f"has no {expected}. Name other columns in data.columns")

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        form = self.form_of(row)
        if not self._is_causal:
            return self._encode_pair(row["prompt"], row["completion"])
        if form == ("messages",):
            messages = parse_messages(row["messages"])
            if not any(message["role"] == "assistant" and message.get("weight") != 0 for message in messages):
                raise Skipped("no turn of the assistant to train on")
            ids, is_target = self._run.chat.encode(messages, row.get("tools"), self._max_tokens)
        else:
            ids, is_target = self._continuation(row["prompt"] if "prompt" in form else "", row[form[-1]])
        if not any(is_target[1 : self._max_tokens]):
            raise Skipped(f"no token to train on within model.max_tokens = {self._max_tokens}")
        # Tokens after the last target, such as a template's final newline, affect no loss.
        length = max(position for position, value in enumerate(is_target[: self._max_tokens]) if value) + 1
        is_cut = len(ids) > self._max_tokens
        features = token_features(self._in_vocabulary(ids[:length]), is_target[:length])
        return features, SampleShape(length=length, truncated=int(is_cut))

    def example(self, row: Row) -> Example:
        """Return the start of the row as a prompt."""
        form = self.form_of(row)
        if form == ("text",):
            return row["text"][:_EXAMPLE_CHARACTERS].rsplit(" ", 1)[0] or row["text"][:1], {"chat": False}
        if form != ("messages",):
            return row["prompt"] if self._is_causal else self._as_trained(row["prompt"]), {"chat": False}
        messages = parse_messages(row["messages"])
        # The first reply, since later ones may lie beyond the model's context.
        reply = next((n for n, message in enumerate(messages) if n and message["role"] == "assistant"), 1)
        history = messages[:reply]
        return history[-1]["content"], {"chat": True, CACHED: (history, row.get("tools"))}

    def _as_trained(self, source: str) -> str:
        """Return as much of a sequence-to-sequence source as training reads."""
        ids = self._run.tokenizer(source, verbose=False).input_ids
        if len(ids) <= self._max_tokens:
            return source
        return self._run.tokenizer.decode(ids[: self._max_tokens - 1], skip_special_tokens=True)

    def _continuation(self, prompt: str, completion: str) -> tuple[list[int], list[bool]]:
        """Return the tokens of a prompt, its completion and the end-of-sequence token, and which are targets."""
        tokenizer = self._run.tokenizer
        start = prompt_ids(self._run, prompt) if prompt else []
        ids = prompt_ids(self._run, prompt + completion)
        if ids[: len(start)] != start:
            # A token spans the boundary. In use, the model will be given the prompt's own tokens.
            ids = start + tokenizer(completion, add_special_tokens=False, verbose=False).input_ids
        if tokenizer.eos_token_id is not None:
            ids = [*ids, tokenizer.eos_token_id]
        return ids, [position >= len(start) for position in range(len(ids))]

    def _encode_pair(self, prompt: str, completion: str) -> tuple[Features, SampleShape]:
        tokenizer, limit = self._run.tokenizer, self._max_tokens
        source, target = (
            tokenizer(prompt, verbose=False).input_ids,
            tokenizer(text_target=completion, verbose=False).input_ids,
        )
        is_cut = max(len(source), len(target)) > limit
        if len(source) > limit:
            # This keeps the special tokens at the source's end. A cut target gets none, since it has not ended.
            source = tokenizer(prompt, truncation=True, max_length=limit).input_ids
        config = self._run.architecture.config
        if (start := getattr(config, "decoder_start_token_id", None)) is None:
            start = self._run.generation_config.decoder_start_token_id
        if start is None:
            raise UserError(f"{self._run.folder} has no decoder_start_token_id. Set it in model.config.")
        ids = self._in_vocabulary([start, *target[:limit]])
        features = token_features(ids, [True] * len(ids), source)
        return features, SampleShape(length=len(source), truncated=int(is_cut))

    def _in_vocabulary(self, ids: list[int]) -> list[int]:
        if (token := max(ids)) >= self._run.architecture.meta_network.get_input_embeddings().num_embeddings:
            name = self._run.tokenizer.convert_ids_to_tokens(token)
            raise Unreadable(f'has the token "{name}", for which the model has no embedding')
        return ids


def prompt_ids(run: RunTokenizer, text: str) -> list[int]:
    """Tokenize text for a causal model to continue: with its start token, if it uses one, and with no end token."""
    ids = run.tokenizer(text, verbose=False).input_ids
    return ids[:-1] if len(ids) > 1 and ids[-1] == run.tokenizer.eos_token_id else ids
