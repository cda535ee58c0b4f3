"""One network in its final form, still without memory.

The order matters: FP8, adapters, freezing, packing, splitting the tokens, recomputing, compiling.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from runner.distributed.sequence import SequenceGroup
from runner.errors import UserError
from runner.hub.weights import meta_tensor
from runner.models.lora import add_adapters, stored_name, train_only
from runner.models.meta_device import blocks_of, build_on_meta
from runner.models.quantization import quantize_frozen_layers
from runner.plugin import EMA_NETWORK, MAIN, Manifest, ModelSpec
from runner.train.precision import PrecisionPolicy


def network_names(manifest: Manifest) -> list[str]:
    """The main one comes first."""
    return [
        *manifest.trained_networks(),
        *manifest.objective.frozen_networks(),
        *([EMA_NETWORK] if manifest.ema else []),
    ]


class MetaModel:
    def __init__(self, manifest: Manifest, name: str, formats: PrecisionPolicy, sequence: SequenceGroup) -> None:
        self.name, self.origin = name, MAIN if name == EMA_NETWORK else name
        self.network = network = build_on_meta(manifest, self.origin)
        self.blocks = blocks_of(manifest, self.origin, network)
        self.notes: list[str] = []
        if name == MAIN and formats.fp8:
            self.notes.append(_convert_to_fp8(network, manifest.model, formats.device))
        if self.origin == MAIN and (manifest.lora or manifest.train.only):
            if manifest.lora:
                add_adapters(network, self.blocks, manifest.lora, manifest.model)
            train_only(network, manifest.train.only)
        if name in manifest.objective.frozen_networks():
            network.requires_grad_(False)

        self.changing: dict[str, Tensor] = {}
        """The outlines of what a checkpoint holds, by their stored names: trained parameters, and buffers."""
        self.frozen: dict[str, Tensor] = {}
        for path, parameter in network.named_parameters():
            (self.changing if parameter.requires_grad else self.frozen)[self.key(path)] = meta_tensor(parameter.shape)
        self.changing |= {key: meta_tensor(buffer.shape, buffer.dtype) for key, buffer in self.buffers().items()}
        self.tied = {self.key(path) for path in network.state_dict()} - self.changing.keys() - self.frozen.keys()
        """Further names of the same tensors."""

        self.quantized_layers = 0
        if (form := manifest.precision.frozen) != "fp32":
            trained = {parameter for parameter in network.parameters() if parameter.requires_grad}
            self.quantized_layers = quantize_frozen_layers(network, self.blocks, form, trained)
            if self.quantized_layers and name != EMA_NETWORK:
                self.notes.append(f"{self.quantized_layers} frozen layers of the {name} keep their weights in {form}.")
        if self.origin == MAIN and sequence.size > 1:
            manifest.model.split_sequence(network, sequence)
        self.learns = name in manifest.trained_networks()
        if not self.learns:
            network.requires_grad_(False)
        network.train(self.learns)

    def key(self, path: str) -> str:
        """A tensor's name in a checkpoint, from its name in the network."""
        return f"{self.origin}/{stored_name(path)}"

    def buffers(self) -> dict[str, Tensor]:
        return {
            self.key(f"{path}.{name}".lstrip(".")): buffer
            for path, module in self.network.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }

    def recompute(self, share: float) -> None:
        if share and not self.blocks and self.origin == MAIN:
            raise UserError("train.activation_checkpointing is on, but this model declares no blocks to recompute.")
        for number, block in enumerate(self.blocks):
            if math.ceil((number + 1) * share) > math.ceil(number * share):
                # partial binds this block now. A closure would look it up late, and recompute the last one.
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def compile(self) -> None:
        # A block is compiled anew for each way that it is called: trained, frozen, without gradient.
        torch._dynamo.config.recompile_limit = 64
        for block in self.blocks or [self.network]:
            # The forward alone, so that a strategy's hooks stay outside. Dynamic from the start: otherwise the first
            # step after a resume would run other kernels.
            block.forward = torch.compile(block.forward, dynamic=True)


def build_meta_models(manifest: Manifest, formats: PrecisionPolicy, sequence: SequenceGroup) -> dict[str, MetaModel]:
    found = {name: MetaModel(manifest, name, formats, sequence) for name in network_names(manifest)}
    if manifest.precision.frozen != "fp32" and not any(meta_model.quantized_layers for meta_model in found.values()):
        raise UserError('precision.frozen would do nothing, since no linear layer in a block is frozen. Use "fp32".')
    for meta_model in found.values():
        meta_model.recompute(float(manifest.train.activation_checkpointing))
    return found


def _convert_to_fp8(network: nn.Module, spec: ModelSpec, device: torch.device) -> str:
    chosen = {name for name, module in network.named_modules() if spec.converts_to_fp8(name, module)}
    if not chosen:
        raise UserError("precision.fp8 is on, but no layer of this model qualifies for FP8. Set it to false.")
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    emulate = device.type != "cuda"
    # Padding lets a product's inner size be any number of rows, where FP8 kernels want a multiple of 16.
    config = Float8LinearConfig(emulate=emulate, pad_inner_dim=not emulate)
    convert_to_float8_training(network, module_filter_fn=lambda _, name: name in chosen, config=config)
    return f"{len(chosen)} layers compute in FP8{', emulated on the CPU' if emulate else ''}."
