"""DiT-style weight initialization for diffusers' transformers.

The adaptive layer norms and the output projection start at zero (adaLN-Zero), so the first prediction is exactly 0.
"""

import re

from torch import nn

_ZERO_INIT = re.compile(r"(^|\.)norm(1|1_context|_out)?\.linear$|^proj_out$")
_NORMAL_INIT = re.compile(r"(^|\.)time_text_embed\.|^context_embedder$")


def initialize(network: nn.Module, name: str) -> None:
    """Initialize the parameters that the submodule `name` holds directly, leaving those of its children alone."""
    for role, parameter in network.get_submodule(name).named_parameters(recurse=False):
        if role == "bias" or _ZERO_INIT.search(name):
            parameter.zero_()
        elif parameter.ndim == 1:
            parameter.fill_(1)
        elif _NORMAL_INIT.search(name):
            parameter.normal_(std=0.02)
        else:
            nn.init.xavier_uniform_(parameter.flatten(1))
