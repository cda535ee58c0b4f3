"""Reads the file of `[helper_adapter]`, at a run's first start. Later starts read the copy that the run stores."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

from torch import nn

from runner.checkpoint.imported_adapter import ImportedAdapter
from runner.checkpoint.init_weights import open_on_each_node
from runner.distributed.world import World
from runner.errors import UserError, listing
from runner.hub.adapter_reading import PEFT_CONFIG, PEFT_STEM
from runner.hub.lora import LORA_A, LORA_B
from runner.hub.revisions import PinnedRevisions
from runner.hub.weights import ChainedWeights, InMemoryWeights, WeightSource
from runner.models.helper_adapter import HELPER_PREFIX
from runner.models.lora import adaptable_layers, stored_name
from runner.models.meta_model import MetaModel
from runner.models.quantization import QuantizedLinear
from runner.plugin import Manifest
from runner.plugin.config.lora import HelperAdapter
from runner.storage import Location


def helper_weights(manifest: Manifest, main: MetaModel, scratch: Path, world: World) -> WeightSource:
    """Return the helper's matrices under the names that the run stores them by. Without a helper, there are none."""
    if (spec := manifest.helper_adapter) is None:
        return ChainedWeights()
    try:
        with world.without_timeout():
            file = Location.of(_download(spec) if spec.is_on_hub else spec.source)
        if not file.exists():
            raise UserError(f"{file} does not exist.")
        adapter = ImportedAdapter.read(open_on_each_node(file, scratch / "helper-adapter", world), manifest.model)
        if adapter is None or adapter.method != "lora":
            raise UserError(f'{file} holds no plain LoRA that a "{manifest.model.type}" model can read.')
        weights = _fitted(adapter, main)
    except UserError as error:
        raise UserError(f"helper_adapter.from: {error}") from error
    world.say(f"The helper adapter of {file} is added to {len(adapter.layers)} layers, except in samples and exports.")
    return weights


def _download(spec: HelperAdapter) -> Path:
    """Download the hub's file, with the config that holds the scale if peft wrote it, and return its path."""
    name, revisions = PurePosixPath(spec.file or ""), PinnedRevisions({})
    if name.stem == PEFT_STEM:
        revisions.file(spec.source, spec.revision, str(name.with_name(PEFT_CONFIG)))
    return revisions.file(spec.source, spec.revision, str(name))[0]


def _fitted(adapter: ImportedAdapter, main: MetaModel) -> WeightSource:
    """Check the adapter against the network, and give its matrices as many dimensions as their layers' weights."""
    layers: dict[str, nn.Module] = adaptable_layers(main.network, convolutions=True)
    layers |= {name: module for name, module in main.network.named_modules() if isinstance(module, QuantizedLinear)}
    weights = main.changing | main.frozen
    shapes = {
        stored_name(name): weights[key].shape for name in layers if (key := main.key(f"{name}.weight")) in weights
    }
    unknown = [name for name in (*adapter.layers, *adapter.others) if name not in shapes]
    if problems := adapter.misshapen(shapes) + [f"{name} is not a layer that can have an adapter" for name in unknown]:
        raise UserError(f"the file's adapters do not fit:\n{listing(problems, 10)}")
    tensors = {}
    for name, parts in adapter.layers.items():
        rows, columns, *kernel = shapes[name]
        tensors[HELPER_PREFIX + name + LORA_A] = parts[LORA_A].reshape(-1, columns, *kernel)
        tensors[HELPER_PREFIX + name + LORA_B] = parts[LORA_B].reshape(rows, -1, *[1] * len(kernel))
    return InMemoryWeights(tensors)
