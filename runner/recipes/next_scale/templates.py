"""The recipe's entries in `runner new`."""

from runner.plugin import Template

TEXT_TO_IMAGE = Template(small="next_scale_t2i.toml", full="full/next_scale_t2i.toml")
TOKENIZER = Template(small="next_scale_tokenizer.toml", full="full/next_scale_tokenizer.toml")
AT_512 = Template(full="full/next_scale_t2i_512.toml")
AT_1024 = Template(full="full/next_scale_t2i_1024.toml")
FIRST_STAGE = Template(full="full/next_scale_t2i_start.toml")
