"""Fresh weights for diffusers' transformers, with which the first prediction is exactly 0."""

import re

from torch import nn

_ZERO = re.compile(r"(^|\.)norm(1|1_context|_out)?\.linear$|^proj_out$")
_SMALL = re.compile(r"(^|\.)time_text_embed\.|^context_embedder$")


def initialize(network: nn.Module, name: str) -> None:
    for role, parameter in network.get_submodule(name).named_parameters(recurse=False):
        if role == "bias" or _ZERO.search(name):
            parameter.zero_()
        elif parameter.ndim == 1:
            parameter.fill_(1)
        elif _SMALL.search(name):
            parameter.normal_(std=0.02)
        else:
            nn.init.xavier_uniform_(parameter.flatten(1))
