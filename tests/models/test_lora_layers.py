"""runner's forward pass for LoRA layers against peft's own."""

import copy

import peft
import pytest
import torch
from torch import nn

from runner.models.lora_layers import use_faster_forward


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layer", [nn.Linear(6, 5), nn.Conv2d(6, 5, 3, 2, 1)], ids=["linear", "convolution"])
def test_outputs_and_gradients_equal_pefts(layer, autocast):
    def results(network):
        torch.manual_seed(0)
        x = torch.randn(2, 6, 6, 6, requires_grad=True)
        with torch.autocast("cpu", enabled=autocast):
            y = network(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *(p for p in network.parameters() if p.requires_grad)])

    # A scale that is a power of two rounds alike wherever it is applied.
    config = peft.LoraConfig(r=2, lora_alpha=8, lora_dropout=0.5, target_modules=["0"], init_lora_weights=False)
    theirs = peft.inject_adapter_in_model(config, nn.Sequential(copy.deepcopy(layer)))
    use_faster_forward((ours := copy.deepcopy(theirs))[0])
    assert type(ours[0]).forward is not type(theirs[0]).forward
    torch.testing.assert_close(results(ours), results(theirs))
