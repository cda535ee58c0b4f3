"""Generates text with transformers' `generate`: a continuation, a reply, a translation or a transcript."""

from __future__ import annotations

import copy
from abc import abstractmethod
from typing import Any

import torch
import transformers

from runner.hub.lora import scaled_adapters
from runner.hub.verbosity import quiet_transformers
from runner.plugin import Assets, File, GeneratedOutput, Location, Sampler, Skipped, Unreadable, UserError
from runner.recipes.transformers.config import Generate, TransformersModel
from runner.recipes.transformers.speech import WhisperProcessing
from runner.recipes.transformers.text import prompt_ids
from runner.recipes.transformers.tokenizer import CHAT, RunTokenizer


def build_sampler(spec: Generate, model: TransformersModel, assets: Assets, device: torch.device) -> Sampler:
    run = RunTokenizer(model, assets)
    if run.architecture.task != "causal" and (spec.chat or spec.system):
        raise UserError(f"The inputs chat and system are for causal language models, unlike {model.pretrained}.")
    if run.architecture.task == "speech":
        return TranscriptSampler(spec, run, device)
    is_chat = spec.chat
    if is_chat is None:
        has_template = run.architecture.task == "causal" and bool(run.tokenizer.chat_template)
        is_chat = spec.system is not None or assets.get(CHAT, has_template)
    if spec.system is not None and not is_chat:
        raise UserError("The input system would do nothing, since the prompt is not a chat. Set chat = true.")
    return TextSampler(spec, run, device, is_chat=is_chat)


class _GeneratingSampler(Sampler):
    """What the samplers for text and for speech share."""

    def __init__(self, spec: Generate, run: RunTokenizer, device: torch.device) -> None:
        self._spec, self._run, self._device = spec, run, device
        self._example: Any = None
        """What the dataset gives beside the prompt: a chat's earlier messages and tools, or a recording."""

    def with_cached(self, cached: Any) -> Sampler:
        sampler = copy.copy(self)
        sampler._example = cached
        return sampler

    def generate(self, network: Any, prompt: str, noise_key: tuple[int, ...]) -> GeneratedOutput:
        # Every token has a new length, for which compiled blocks would be compiled again.
        with (
            scaled_adapters(network, self._spec.lora_scale),
            torch.compiler.set_stance("force_eager"),
            quiet_transformers(),
        ):
            tokens, limit = self._new_tokens(network, prompt)
        text = self._run.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        note = f"cut off after {limit} tokens" if len(tokens) >= limit else ""
        return GeneratedOutput(
            ".txt", (text if self._run.architecture.task == "causal" else text.strip()).encode(), note
        )

    @abstractmethod
    def _new_tokens(self, network: Any, prompt: str) -> tuple[list[int], int]:
        """Return the generated tokens without the one that stopped them, and the most that there could have been."""

    def _limit(self, given: int) -> int:
        context = self._run.architecture.context_length
        return min(self._spec.max_new_tokens, context - given) if context else self._spec.max_new_tokens


class TextSampler(_GeneratingSampler):
    def __init__(self, spec: Generate, run: RunTokenizer, device: torch.device, *, is_chat: bool) -> None:
        super().__init__(spec, run, device)
        self._is_chat, self._is_causal = is_chat, run.architecture.task == "causal"

    def check(self, prompt: str) -> None:
        if not (length := len(self._prompt_ids(prompt))):
            raise UserError("A prompt is empty. Give some text to continue.")
        if (context := self._run.architecture.context_length) and length + self._is_causal > context:
            raise UserError(f"A prompt has {length} tokens, and the model only {context} positions: {prompt[:60]!r}")

    def _prompt_ids(self, prompt: str) -> list[int]:
        if not self._is_causal:
            return self._run.tokenizer(prompt, verbose=False).input_ids
        if not self._is_chat:
            return prompt_ids(self._run, prompt)
        messages, tools = self._example or ([{"role": "user", "content": prompt}], None)
        if self._spec.system is not None:
            messages = [
                {"role": "system", "content": self._spec.system},
                *(m for m in messages if m["role"] != "system"),
            ]
        try:
            return self._run.chat.prompt_ids(messages, tools)
        except Unreadable as error:
            raise UserError(f"The prompt {prompt[:60]!r} {error}.") from error

    def _new_tokens(self, network: Any, prompt: str) -> tuple[list[int], int]:
        ids, spec = torch.tensor([self._prompt_ids(prompt)], device=self._device), self._spec
        given, stops = ids.shape[1] if self._is_causal else 1, self._run.stop_ids(chat=self._is_chat)
        sampling = {"do_sample": True, "temperature": spec.temperature, "top_p": spec.top_p, "top_k": 0}
        # Of the published settings only the special tokens apply, so that the manifest alone decides how to decode.
        published = self._run.generation_config
        network.generation_config = transformers.GenerationConfig(
            max_new_tokens=self._limit(given),
            eos_token_id=stops,
            pad_token_id=stops[0] if stops else 0,
            bos_token_id=published.bos_token_id,
            decoder_start_token_id=published.decoder_start_token_id,
            **(sampling if spec.temperature else {}),
        )
        tokens = network.generate(input_ids=ids, attention_mask=torch.ones_like(ids), synced_gpus=False)[
            0, given:
        ].tolist()
        return tokens[:-1] if tokens[-1] in stops else tokens, self._limit(given)


class TranscriptSampler(_GeneratingSampler):
    _PREFIX_TOKENS = 4

    def __init__(self, spec: Generate, run: RunTokenizer, device: torch.device) -> None:
        super().__init__(spec, run, device)
        self._whisper = WhisperProcessing(run)

    def check(self, prompt: str) -> None:
        if self._example is None:
            self._spectrogram(prompt)

    def _spectrogram(self, prompt: str) -> torch.Tensor:
        file: File = self._example or Location.of(prompt)
        if isinstance(file, Location) and not file.fs.isfile(file.uri):
            raise UserError(f"Whisper's prompt is the path of a recording, and there is no file {prompt[:200]!r}.")
        try:
            return self._whisper.spectrogram(file)[0]
        except (Skipped, Unreadable) as error:
            raise UserError(f"{prompt}: {error}.") from error

    def _new_tokens(self, network: Any, prompt: str) -> tuple[list[int], int]:
        spec, limit = self._spec, self._limit(self._PREFIX_TOKENS)
        sampling = {"temperature": spec.temperature, "top_p": spec.top_p, "top_k": 0} if spec.temperature else {}
        network.generation_config = copy.deepcopy(self._run.generation_config)
        features = self._spectrogram(prompt)[None].to(self._device)
        options = {
            "max_new_tokens": limit,
            "num_beams": 1,
            "return_timestamps": False,
            **self._whisper.task,
            **sampling,
        }
        return network.generate(features, **options)[0].tolist(), limit
