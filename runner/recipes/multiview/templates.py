"""The recipe's entries in `runner new`."""

from runner.plugin import Template

VIDEO = Template(small="multiview_video.toml", full="full/multiview_video.toml")
