"""`train.offload_blocks` without a GPU. tests/integration/simulated_gpu has the tests of its memory."""

import copy
import re
from functools import partial
from unittest import mock

import pytest
import torch
from experts import Network
from helpers import check_error, log_of, results, train

from runner.errors import UserError
from runner.manifest.resolve import resolve
from runner.models import activation_checkpointing
from runner.models.meta_device import BlockParameters
from runner.models.offloading import BlockOffloader, _OffloadedBlock
from runner.models.quantization import quantize_frozen_layers
from runner.train import tasks

EXPERTS = ("model.type=experts", "objective.type=experts", "train.steps=2")
PARTIAL = (*EXPERTS, 'train.only=["*.norm.*"]')
OFFLOAD = "train.offload_blocks=1"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (EXPERTS, "since all weights train"),
        ((*PARTIAL, "train.offload_activations=true"), "needs train.activation_checkpointing"),
        ((*PARTIAL, "parallel.type=fsdp"), "FSDP shards the frozen weights"),
        ((*PARTIAL, "parallel.type=deepspeed"), "DeepSpeed needs all weights on the GPU"),
        ((*PARTIAL, "parallel.type=deepspeed", "parallel.zero_stage=3"), "ZeRO-3 shards the frozen weights"),
    ],
)
def test_it_is_refused_where_it_cannot_work(toy, settings, message):
    assert message in check_error(toy, *settings, OFFLOAD)


def test_on_a_cpu_it_says_that_it_does_nothing(store, toy):
    run = train(store, toy, *PARTIAL, OFFLOAD)
    assert "does nothing on a CPU" in log_of(run) and results(run) == results(train(store, toy, *PARTIAL))


def test_the_report_suggests_it_and_gives_the_host_memory(toy):
    def report(*settings):
        sizes = ("model.width=512", "model.blocks=4", "precision.compute=fp32", "resources.gpu_memory=16Mi")
        return "\n".join(tasks.check_model(resolve(toy, [*PARTIAL, *sizes, *settings]).dump())[-1])

    # Eight blocks, each with two matrices of 2 MiB.
    text = report(OFFLOAD, "parallel.processes_per_node=2", "resources.memory=50Mi")
    assert "32.0 MiB for each GPU, 64.1 MiB on each node" in text and "exceeds resources.memory" in text
    assert "prefetching: 8.0 MiB" in text and "That fits" in text
    small = ("train.micro_batch=1", "train.activation_checkpointing=true", "precision.frozen=nf4")
    assert re.search(f"It would fit.*{OFFLOAD}", report(*small, "resources.gpu_memory=5Mi"))
    with pytest.raises(UserError, match="no weight in a block is frozen"):
        report(OFFLOAD, 'train.only=["experts.*"]')


@pytest.fixture
def pair(toy, request):
    """A network, its offloaded copy and the offloader. The CPU stands in for the GPU, and has no streams."""
    torch.manual_seed(0)
    network = Network(resolve(toy, EXPERTS).manifest.model)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_("norm" in name or "stem" in name)
    weight = network.experts[0][1].up.weight
    quantize_frozen_layers(network, [network.experts[0][1]], "int8", {network.experts[0][1].down.weight})
    network.experts[0][1].up.packed = torch.nn.Parameter(
        torch.zeros_like(network.experts[0][1].up.packed, device="cpu"), False
    )
    network.experts[0][1].up.quantize(weight)
    twin, wrap = copy.deepcopy(network), getattr(request, "param", lambda forward: forward)
    for block in (block for model in (network, twin) for expert in model.experts for block in expert):
        block.forward = wrap(block.forward)
    stand_ins = {name: mock.MagicMock() for name in ("Event", "Stream", "stream", "current_stream", "cudart")}
    stand_ins["cudart"]().cudaHostRegister.return_value = 0
    with mock.patch.multiple(torch.cuda, **stand_ins):
        offloader = BlockOffloader(torch.device("cpu"))
        for name, block in twin.named_modules():
            if name.count(".") == 2:
                frozen = {path: p for path, p in block.named_parameters(name) if not p.requires_grad}
                offloader.allocate(group := BlockParameters(block, frozen))
                for path, parameter in frozen.items():
                    parameter.copy_(network.get_parameter(path))
                offloader.attach(group)
        yield network, twin, offloader


def resident(network):
    return sum(bool(block.down.weight.untyped_storage().nbytes()) for expert in network.experts for block in expert)


def checkpointed(forward):
    return partial(activation_checkpointing.checkpointed, forward)


def compiled(forward):
    return torch.compile(forward, dynamic=True)


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(lambda forward: forward, id="plain"),
        pytest.param(checkpointed, id="checkpointed"),
        pytest.param(compiled, id="compiled", marks=pytest.mark.exhaustive),
        pytest.param(lambda forward: compiled(checkpointed(forward)), id="both", marks=pytest.mark.exhaustive),
    ],
    indirect=True,
)
def test_blocks_may_be_skipped_and_called_several_times_for_one_backward_pass(pair):
    network, twin, offloader = pair
    for experts in ((0,), (1, 1), (0, 1, 0)):
        for model in (network, twin):
            x = torch.tensor([[0.5], [2.0]])
            for expert in experts:
                x = model(x, expert)
            x.sum().backward()
        assert resident(twin) == 2
        offloader.release()
        assert resident(twin) == 0
    expected, found = ({n: p.grad for n, p in m.named_parameters() if p.requires_grad} for m in (network, twin))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_the_order_of_the_blocks_is_learned_so_that_each_is_prefetched_and_none_in_vain(pair):
    _, network, offloader = pair
    events, load = [], _OffloadedBlock.load
    for block in network.experts[1]:
        block.norm.register_forward_pre_hook(lambda *_: events.append("run"))
    with mock.patch.object(_OffloadedBlock, "load", lambda *arguments: events.append("load") or load(*arguments)):
        for _ in range(2):
            events.clear()
            network(torch.ones(1, 1), 1).sum().backward()
            offloader.release()
    # The backward pass finds the last two blocks still there.
    assert events == ["load", "load", "run", "load", "run", "run", "load"]


def test_a_second_derivative_is_an_error_and_reads_no_freed_memory(pair):
    x = torch.ones(1, 1, requires_grad=True)
    with pytest.raises(UserError, match="second derivatives"):
        torch.autograd.grad(pair[1](x, 0).sum(), x, create_graph=True)
