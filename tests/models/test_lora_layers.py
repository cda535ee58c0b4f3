"""runner's forward pass for LoRA layers against peft's own."""

import copy
from functools import partial

import peft
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from runner.models.activation_checkpointing import checkpointed
from runner.models.lora_layers import use_faster_forward


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layer", [nn.Linear(6, 5), nn.Conv2d(6, 5, 3, 2, 1)], ids=["linear", "convolution"])
@pytest.mark.parametrize("alpha", [2, 8])
def test_outputs_and_gradients_equal_pefts(layer, autocast, alpha):
    def results(network):
        torch.manual_seed(0)
        x = torch.randn(2, 6, 6, 6, requires_grad=True)
        with torch.autocast("cpu", enabled=autocast):
            y = network(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *(p for p in network.parameters() if p.requires_grad)])

    # A scale that is a power of two rounds alike wherever it is applied.
    config = peft.LoraConfig(r=2, lora_alpha=alpha, lora_dropout=0.5, target_modules=["0"], init_lora_weights=False)
    theirs = peft.inject_adapter_in_model(config, nn.Sequential(copy.deepcopy(layer)))
    use_faster_forward((ours := copy.deepcopy(theirs))[0])
    assert type(ours[0]).forward is not type(theirs[0]).forward
    torch.testing.assert_close(results(ours), results(theirs))


def test_checkpointing_does_not_repeat_the_frozen_matmul_that_ends_a_block():
    def flops(call):
        with FlopCounterMode(display=False) as counter:
            call(torch.randn(4, 64, requires_grad=True)).sum().backward()
        return counter.get_total_flops()

    block = peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0"]), nn.Sequential(nn.Linear(64, 64)))
    use_faster_forward(block[0])
    assert flops(partial(checkpointed, block)) - flops(block) == 2 * (2 * 4 * 64 * 2), "only A and B run again"
