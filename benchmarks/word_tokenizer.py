"""A tokenizer of whole words, for random text encoders in the published layouts."""

import re
from typing import Any

import transformers
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video_image2video import DEFAULT_PROMPT_TEMPLATE
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<image>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
# As in Llama 3, a space before a digit is a token, which makes the template as long as with the real tokenizer.
_SHARDS = r"\n+|\w+|[^\w\s]| (?=\d)"
WORDS = "a red green blue square cross moves left right up down grows car hand bottle"
VOCABULARY = [*SPECIAL, *sorted(set(re.findall(_SHARDS, f"{DEFAULT_PROMPT_TEMPLATE['template']} {WORDS}")))]


def tokenizer(template: str, most: int) -> Any:
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Split(Regex(_SHARDS), "removed", invert=True)
    words.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    names = {"pad_token": "<pad>", "unk_token": "<unk>", "extra_special_tokens": SPECIAL[1:]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=most, **names)
