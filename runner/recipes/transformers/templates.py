"""The recipe's entries in `runner new`."""

from runner.plugin import Template

CHAT = Template(small="pretrained/smollm2_lora.toml", full="full/qwen3_8b_qlora.toml")
WHISPER = Template(small="pretrained/whisper_tiny.toml")
