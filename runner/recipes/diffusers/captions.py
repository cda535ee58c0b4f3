"""Turns a row's caption into the captions that are trained on, and encodes them with the pipeline's text encoders."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import diffusers
import torch
from PIL import Image

from runner.diffusion.captions import truncation_message
from runner.diffusion.family import Family
from runner.diffusion.pipeline import FrozenComponents
from runner.plugin import PRIOR_ROLE, Encoder, EncoderOverflow, Features, Row, SampleShape, Unreadable, normal
from runner.recipes.diffusers.config import DiffusersModel
from runner.recipes.diffusers.references import read_references

PLACEHOLDER = "[trigger]"
EMPTY = "empty"


def shuffled_tags(caption: str, keep: int, order: int) -> str:
    """Shuffle the comma-separated tags after the first `keep` into their nth order. Order 0 is the caption's own."""
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
    if order == 0 or len(tags) - keep < 2:
        return caption
    permutation = normal((len(tags) - keep,), "tags", caption, order).argsort().tolist()
    return ", ".join([*tags[:keep], *(tags[keep + index] for index in permutation)])


def with_trigger(caption: str, trigger: str) -> str:
    """Return the caption with the trigger word in place of its placeholder, or else at its start if it lacks it."""
    caption = caption.replace(PLACEHOLDER, trigger)
    if re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption):
        return caption
    return f"{trigger}, {caption}" if caption else trigger


def captions_of(row: Row, model: DiffusersModel) -> list[str]:
    """Return the captions that the row trains on, its own order of tags first."""
    text, trigger = row.get("text", ""), None if PRIOR_ROLE in row else model.trigger
    if not (text or trigger):
        remedy = "its source's caption key" if PRIOR_ROLE in row else "data.caption or model.trigger"
        raise Unreadable(f"has no caption. Add one, or set {remedy}")
    if PLACEHOLDER in text and not trigger:
        reason = "it is a prior image" if PRIOR_ROLE in row else "model.trigger is not set"
        raise Unreadable(f"has {PLACEHOLDER} in its caption, but {reason}")
    orders = (shuffled_tags(text, model.augment.keep_tags, order) for order in range(model.augment.tag_orders))
    return [*dict.fromkeys(with_trigger(caption, trigger) if trigger else caption for caption in orders)]


class CaptionsEncoder(Encoder):
    """Caches the embeddings of each of a row's captions, as "NUMBER/NAME".

    The empty caption's are a variant, or "empty/NAME" of each row if the text encoder also reads the references.
    """

    fixed_shape = SampleShape()

    def __init__(self, model: DiffusersModel, family: Family, components: FrozenComponents) -> None:
        self._model, self._family, self._components, augment = model, family, components, model.augment
        self._empty_in_rows = family.prompt_reads_references and augment.drop_caption > 0
        self.reads = ("text", PRIOR_ROLE, *(("control",) if family.prompt_reads_references else ()))
        self.identity = [family.identity, diffusers.__version__, components.text_identity, model.trigger]
        self.identity += [augment.tag_orders, augment.keep_tags, self._empty_in_rows]
        self.limits = [
            f"{limit} tokens{f' for the text encoder of {name} only' * (number > 0)}"
            for number, (name, limit) in enumerate(family.token_limits.items())
        ]
        self.truncations = [*map(truncation_message, self.limits)]

    def encode(self, row: Row) -> tuple[Features, SampleShape]:
        captions = captions_of(row, self._model)
        references = read_references(row, self._model, self._family) if self._family.prompt_reads_references else []
        texts = {str(number): text for number, text in enumerate(captions)} | (
            {EMPTY: ""} if self._empty_in_rows else {}
        )
        features = {
            f"{key}/{name}": values
            for key, text in texts.items()
            for name, values in self.embed(text, references).items()
        }
        return features, SampleShape(truncated=self.exceeded_limit(captions[0]))

    def variants(self, sizes: Collection[tuple[int, int]]) -> Mapping[str, Callable[[], Features]]:
        return {} if self._family.prompt_reads_references else {EMPTY: lambda: self.embed("", [])}

    @torch.no_grad()
    def embed(self, text: str, references: Sequence[Image.Image]) -> Features:
        """Encode one caption or prompt."""
        pipeline = self._components.text
        with _without_pipeline_warnings():
            features = self._family.encode_prompt(pipeline, text, references, self._components.device)
        if not all(values.isfinite().all() for values in features.values()):
            raise EncoderOverflow('A text encoder gives values that are not finite. Set model.text_dtype = "fp32".')
        return {name: values.to("cpu", copy=True).contiguous() for name, values in features.items()}

    def exceeded_limit(self, text: str) -> int:
        """Return which of `limits` the text exceeds first, counted from 1, or 0 if it is encoded whole."""
        pipeline = self._components.text
        for number, (name, limit) in enumerate(self._family.token_limits.items(), 1):
            if len(getattr(pipeline, name)(self._family.templated(pipeline, text), verbose=False).input_ids) > limit:
                return number
        return 0


@contextmanager
def _without_pipeline_warnings() -> Iterator[None]:
    """Silence the pipelines' warning for every truncated caption. These are counted, and reported once."""
    loggers = [logging.getLogger(name) for name in ("diffusers.pipelines", "transformers.tokenization_utils_base")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
