"""Inductor's own code for an H100, on the simulated GPU."""

import pytest
from simulated import require_simulator

from benchmarks import full_size
from benchmarks.simulated_gpu import inductor, runtime

pytestmark = pytest.mark.simulated_gpu


def graphs_and_launches(lengths):
    """Train compiled attention on each length. Return the number of graphs, and the launches for the last length."""
    full_size.simulate_without_values()
    inductor.enable()
    import torch
    import torch.nn.functional as F

    from runner.models.compilation import compile_blocks
    from runner.train.kernels import set_process_defaults

    set_process_defaults()
    attend, launches = torch.nn.Module(), runtime.variable("launches")
    attend.forward = lambda x: F.scaled_dot_product_attention(x, x, x.sin())
    compile_blocks([attend])
    for length in lengths:
        x = torch.empty(2, 4, length, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        launches.value = 0
        attend(x).backward(torch.empty_like(x))
    return torch._dynamo.utils.counters["stats"]["unique_graphs"], launches.value


def test_flash_attention_has_one_graph_for_aligned_and_unaligned_lengths(monkeypatch):
    require_simulator()
    monkeypatch.setenv("TORCHINDUCTOR_FX_GRAPH_CACHE", "0")
    graphs, launches = full_size.in_new_process(graphs_and_launches, (301, 304, 64))
    # Attention and one fused kernel, in each direction.
    assert graphs == 1 and launches >= 4


def layouts_of_convolutions():
    """Return whether the output is channels-last with no such operand, with such an input, and with such a weight."""
    full_size.simulate_without_values()
    import torch

    from benchmarks.simulated_gpu import cudnn

    cudnn.replace_operators()
    x, weight = torch.empty(2, 8, 6, 6, device="cuda"), torch.empty(8, 8, 3, 3, device="cuda")
    last = {"memory_format": torch.channels_last}
    pairs = ((x, weight), (x.to(**last), weight), (x, weight.to(**last)))
    return [
        [convolve(*pair).is_contiguous(**last) for pair in pairs] for convolve in (torch.conv2d, torch.conv_transpose2d)
    ]


def test_convolutions_keep_the_channels_last_layout_that_inductor_expects_of_cudnn():
    require_simulator()
    assert full_size.in_new_process(layouts_of_convolutions) == [[False, True, True]] * 2
