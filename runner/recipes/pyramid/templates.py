"""The recipe's entries in `runner new`."""

from runner.plugin import Template

VIDEO = Template(small="pyramid_flow.toml", full="full/pyramid_flow.toml")
IMAGE = Template(full="full/pyramid_flow_image.toml")
SD3 = Template(full="full/pyramid_flow_sd3.toml")
