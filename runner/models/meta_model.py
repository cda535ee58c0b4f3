"""Applies the manifest's transformations to a network while it is still on the meta device.

The order matters: FP8, LoRA, freezing, quantization, sequence parallelism, activation checkpointing, compilation.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from runner.distributed.sequence import SequenceGroup
from runner.errors import UserError
from runner.hub.weights import meta_tensor
from runner.models.activation_checkpointing import checkpointed
from runner.models.compilation import compile_blocks
from runner.models.from_pretrained import explaining_from_pretrained
from runner.models.lora import add_adapters, stored_name, train_only
from runner.models.meta_device import blocks_of, build_on_meta, evenly_spaced, initializer_of, tied_names
from runner.models.precision import PrecisionPolicy
from runner.models.quantization import quantize_frozen_layers
from runner.plugin import EMA_NETWORK, MAIN, Manifest, ModelSpec


def network_names(manifest: Manifest) -> list[str]:
    """Return the names of all of a run's networks, the main one first."""
    return [
        *manifest.trained_networks(),
        *manifest.objective.frozen_networks(),
        *([EMA_NETWORK] if manifest.ema else []),
    ]


class MetaModel:
    """One network in its final structure, with its parameters on the meta device."""

    def __init__(self, manifest: Manifest, name: str, precision: PrecisionPolicy, sequence: SequenceGroup) -> None:
        self.name = name
        self.origin = MAIN if name == EMA_NETWORK else name
        """The network whose architecture and checkpoint names this one has. The EMA copy has the main one's."""
        with explaining_from_pretrained(self.origin, has_initializer=initializer_of(manifest, self.origin) is not None):
            self.network = network = build_on_meta(manifest, self.origin)
            # A model that transformers has loaded fails only here, when it first changes mode on the meta device.
            network.train()
        self.blocks = blocks_of(manifest, self.origin, network)
        self.offload_fraction = manifest.train.offload_blocks
        """The fraction of the blocks whose frozen weights `MaterializedModel` keeps in host memory."""
        self.notes: list[str] = []
        """Lines for the run's log."""
        if name == MAIN and precision.fp8:
            self.notes.append(_convert_to_fp8(network, manifest.model, precision.device))
        if self.origin == MAIN and (manifest.lora or manifest.train.only):
            if manifest.lora:
                add_adapters(network, self.blocks, manifest.lora, manifest.model)
            train_only(network, manifest.train.only)
        if name in manifest.objective.frozen_networks():
            network.requires_grad_(False)

        self.changing: dict[str, Tensor] = {}
        """Meta tensors of what a checkpoint holds, by checkpoint name: trained parameters and persistent buffers."""
        self.frozen: dict[str, Tensor] = {}
        """Meta tensors of the frozen parameters before quantization, by checkpoint name."""
        for path, parameter in network.named_parameters():
            (self.changing if parameter.requires_grad else self.frozen)[self.key(path)] = meta_tensor(parameter.shape)
        self.changing |= {key: meta_tensor(buffer.shape, buffer.dtype) for key, buffer in self.buffers().items()}
        self.tied = {self.key(path): self.key(first) for path, first in tied_names(network).items()}
        """The first name of each tied tensor, by its other names. A checkpoint holds it once, under the first."""

        self.quantized_layers = 0
        if (dtype := manifest.precision.frozen) != "fp32":
            trained = {parameter for parameter in network.parameters() if parameter.requires_grad}
            self.quantized_layers = quantize_frozen_layers(network, self.blocks, dtype, trained)
            if self.quantized_layers and name != EMA_NETWORK:
                self.notes.append(f"{self.quantized_layers} frozen layers of the {name} keep their weights in {dtype}.")
        if self.origin == MAIN and sequence.size > 1:
            manifest.model.split_sequence(network, sequence)
        self.is_trained = name in manifest.trained_networks()
        if not self.is_trained:
            network.requires_grad_(False)
        network.train(self.is_trained)

    def key(self, path: str) -> str:
        """Return a tensor's name in a checkpoint, given its name in the network."""
        return f"{self.origin}/{stored_name(path)}"

    def parameters(self) -> dict[str, Tensor]:
        """Return meta tensors of the trained and the frozen parameters, by checkpoint name."""
        buffers = self.buffers()
        return {key: meta for key, meta in (self.changing | self.frozen).items() if key not in buffers}

    def buffers(self) -> dict[str, Tensor]:
        """Return the persistent buffers themselves, by checkpoint name."""
        return {
            self.key(f"{path}.{name}".lstrip(".")): buffer
            for path, module in self.network.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }

    def enable_activation_checkpointing(self, fraction: float) -> None:
        """Checkpoint the activations of this fraction of the blocks, evenly spaced."""
        if fraction and not self.blocks and self.origin == MAIN:
            raise UserError("train.activation_checkpointing is on, but this model declares no repeated blocks.")
        for block in evenly_spaced(self.blocks, fraction):
            # partial binds this block's forward now. A lambda would look it up late, and call the last block.
            block.forward = functools.partial(checkpointed, block.forward)

    def compile(self, *, dynamic: bool) -> None:
        """Compile each block, or the whole network if it has no blocks."""
        compile_blocks(self.blocks or [self.network], dynamic=dynamic)


def build_meta_models(manifest: Manifest, precision: PrecisionPolicy, sequence: SequenceGroup) -> dict[str, MetaModel]:
    """Build all of a run's networks on the meta device, by name."""
    meta_models = {name: MetaModel(manifest, name, precision, sequence) for name in network_names(manifest)}
    if manifest.precision.frozen != "fp32" and not any(
        meta_model.quantized_layers for meta_model in meta_models.values()
    ):
        raise UserError('precision.frozen would do nothing, since no linear layer in a block is frozen. Use "fp32".')
    for meta_model in meta_models.values():
        meta_model.enable_activation_checkpointing(float(manifest.train.activation_checkpointing))
    return meta_models


def frozen_tensors(meta_models: Mapping[str, MetaModel]) -> dict[str, Tensor]:
    """Return meta tensors of all networks' frozen parameters, by checkpoint name."""
    return {key: meta for meta_model in meta_models.values() for key, meta in meta_model.frozen.items()}


def _convert_to_fp8(network: nn.Module, spec: ModelSpec, device: torch.device) -> str:
    """Swap the layers that the model selects for torchao's FP8 layers, and return a line for the log."""
    names = {name for name, module in network.named_modules() if spec.converts_to_fp8(name, module)}
    if not names:
        raise UserError("precision.fp8 is on, but no layer of this model qualifies for FP8. Set it to false.")
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    emulate = device.type != "cuda"
    # FP8 matmuls need an inner dimension that is a multiple of 16. Padding allows any number of tokens.
    config = Float8LinearConfig(emulate=emulate, pad_inner_dim=not emulate)
    convert_to_float8_training(network, module_filter_fn=lambda _, name: name in names, config=config)
    return f"{len(names)} layers compute in FP8{', emulated on the CPU' if emulate else ''}."
