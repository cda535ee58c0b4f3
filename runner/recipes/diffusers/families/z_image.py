"""Z-Image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from runner.diffusion.family import (
    Conditioning,
    Family,
    Shapes,
    chat_prompt,
)
from runner.plugin import Features


class ZImage(Family):
    """Its denoiser takes lists of unpadded samples, and its time runs the other way, from noise at 0 to data at 1."""

    def encode_prompt(self, pipeline: Any, text: str, references: Sequence[Image.Image], device: Any) -> Features:
        tokens, _ = pipeline.encode_prompt(text, device, do_classifier_free_guidance=False, max_sequence_length=512)
        return {"prompt_embeds": tokens[0]}

    def templated(self, pipeline: Any, text: str) -> str:
        return chat_prompt(pipeline.tokenizer, text, enable_thinking=True)

    def collate_prompts(self, prompts: Sequence[Features]) -> dict[str, Any]:
        return {"prompt_embeds": [prompt["prompt_embeds"].float() for prompt in prompts]}

    def predict(self, denoiser: Any, x: Tensor, time: Tensor, given: Conditioning) -> Tensor:
        outputs = denoiser(list(x[:, :, None]), 1 - time, given["prompt_embeds"], return_dict=False)[0]
        return -torch.stack(outputs)[:, :, 0]

    def prompt_shapes(self) -> Shapes:
        return {"prompt_embeds": (512, self.config["cap_feat_dim"])}

    def prompt_arguments(self, prompt: Features, negative: Features) -> dict[str, Any]:
        return {name: list(batch) for name, batch in super().prompt_arguments(prompt, negative).items()}
