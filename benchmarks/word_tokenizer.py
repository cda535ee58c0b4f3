"""A word-level tokenizer, to go with randomly initialized text encoders saved in the published layouts."""

import re
from typing import Any

import transformers
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video_image2video import DEFAULT_PROMPT_TEMPLATE
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
# As in Llama 3, a space before a digit is its own token. This gives Hunyuan's prompt template the same length as it
# has with the real tokenizer.
_TOKEN_PATTERN = r"\n+|\w+|[^\w\s]| (?=\d)"
WORDS = "a red green blue square cross moves left right up down grows car hand bottle"
VOCABULARY = [*SPECIAL, *sorted(set(re.findall(_TOKEN_PATTERN, f"{DEFAULT_PROMPT_TEMPLATE['template']} {WORDS}")))]


def tokenizer(template: str, max_length: int) -> Any:
    """Return a transformers tokenizer that adds special tokens by `template`, such as "<s> $A </s>"."""
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Split(Regex(_TOKEN_PATTERN), "removed", invert=True)
    words.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    names = {"pad_token": "<pad>", "unk_token": "<unk>", "extra_special_tokens": SPECIAL[1:]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=max_length, **names)
