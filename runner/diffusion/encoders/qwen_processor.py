"""A Qwen2-VL processor for still images. transformers' own also builds a video processor, which needs torchvision."""

from typing import Any

from transformers import ProcessorMixin, Qwen2VLProcessor


class StillImageProcessor(Qwen2VLProcessor):  # type: ignore[misc]
    """transformers finds the parts to load in this signature."""

    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str | None = None, **_: Any) -> None:
        self.image_token, self.video_token = "<|image_pad|>", "<|video_pad|>"
        self.image_token_id = tokenizer.convert_tokens_to_ids(self.image_token)
        self.video_token_id = tokenizer.convert_tokens_to_ids(self.video_token)
        ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)
