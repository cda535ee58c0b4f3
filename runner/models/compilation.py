"""Compiles blocks so that each gets one graph for all the shapes that its inputs have in training."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

_LOGSUMEXP = 5
"""Its position among the arguments of FlashAttention's backward operator."""


def compile_blocks(blocks: Iterable[torch.nn.Module], *, dynamic: bool = True) -> None:
    """Compile each block's `forward`, so that a strategy's hooks stay outside the graph.

    This also configures the compiler for the whole process.
    """
    _configure(dynamic=dynamic)
    for block in blocks:
        # By default torch turns dynamic once it has seen two shapes, so a resume would start with other kernels.
        block.forward = torch.compile(block.forward, dynamic=dynamic)


def _configure(*, dynamic: bool) -> None:
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor
    from torch._inductor.lowering import add_layout_constraint
    from torch.fx.experimental import _config as shapes

    # A block is recompiled for each way that it is called: trained, frozen, under no_grad. With static shapes, a
    # UNet also has graphs for each resolution level.
    dynamo.recompile_limit = 64 if dynamic else 256
    # Otherwise every epsilon and LoRA scale is an input of the graph, which costs host time at each call.
    dynamo.specialize_float = True
    # transformers' attention sets a context variable, for which a checkpointed block would not be compiled at all.
    dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Sizes that happen to be equal in the first batch, such as those of text and image, need not stay so.
    shapes.use_duck_shape = False
    # This fusion recompiles whenever the number of tokens crosses one of its thresholds.
    inductor.triton.mix_order_reduction = False
    add_layout_constraint(torch.ops.aten._scaled_dot_product_flash_attention_backward.default, _flash_backward_layout)


def _flash_backward_layout(node: Any, *arguments: Any, **keywords: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Apply Inductor's layout rule for attention, but pass the logsumexp contiguous, as eager mode does.

    Inductor's rule asks whether its rows are aligned, and so compiles once for token counts that are multiples of 8
    and once for the others.
    """
    from torch._inductor.ir import ExternKernel
    from torch._inductor.lowering import sdpa_constraint

    laid_out, keywords = sdpa_constraint(node, *arguments[:_LOGSUMEXP], None, *arguments[_LOGSUMEXP + 1 :], **keywords)
    logsumexp = ExternKernel.require_contiguous(arguments[_LOGSUMEXP])
    return (*laid_out[:_LOGSUMEXP], logsumexp, *laid_out[_LOGSUMEXP + 1 :]), keywords
