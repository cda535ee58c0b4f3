"""The recipe's entries in `runner new`."""

from runner.plugin import Template

LORA = Template(small="hunyuan_i2v_lora.toml", full="full/hunyuan_i2v_lora.toml")
LORA_24GB = Template(full="full/hunyuan_i2v_lora_24gb.toml")
