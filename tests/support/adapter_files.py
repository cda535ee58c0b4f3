"""A network with random adapters from peft, as a finished run has it, and its exports."""

import copy

import torch
from diffusers_runs import manifest_for
from helpers import ROOT
from safetensors.torch import save_file

from runner.hub.files import open_weights
from runner.hub.lora import is_adapter
from runner.hub.revisions import PinnedRevisions
from runner.hub.weights import ChainedWeights, InMemoryWeights, MergedLora, read_tensors
from runner.manifest.resolve import resolve
from runner.models.lora import add_adapters, stored_name
from runner.plugin import ExporterSpec
from runner.storage import Location

DEMOS = {"hunyuan": "hunyuan_i2v_lora", "pyramid": "pyramid_flow"}
EVERY_LAYER = ("lora.rank=2", "lora.alpha=6.0", 'lora.targets=["*"]')
_WITH_CONVOLUTIONS = ("sdxl", "ddpm", "sd3", "wan", "hunyuan")


def tensors_of(source):
    return read_tensors(source, source.meta_tensors)


def saved(tensors, path, metadata=None):
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, path, metadata)
    return path


class Adapted:
    """One of the demos or of `diffusers_runs.CASES`, by default with an adapter on every layer."""

    def __init__(self, name, folder, *settings):
        if name in _WITH_CONVOLUTIONS and not any("targets" in s or "lokr" in s for s in settings):
            settings += ("lora.convolutions=true",)
        self.folder, settings = folder, (*EVERY_LAYER, *settings, "lora.init=uniform")
        torch.manual_seed(0)
        if name in DEMOS:
            self.manifest = resolve(ROOT / f"manifests/{DEMOS[name]}.toml", settings).manifest
        else:
            self.manifest = manifest_for(name, folder, *settings)
        self.model = self.manifest.model
        self.plain = self.model.build().eval()
        if name not in DEMOS:
            self.plain.load_state_dict(tensors_of(self.model.pretrained_weights(PinnedRevisions({}))))
        self.base, self.network = self.plain.state_dict(), copy.deepcopy(self.plain)
        add_adapters(self.network, self.model.repeated_blocks(self.network), self.manifest.lora, self.model)
        drawn, state = {}, self.network.state_dict(keep_vars=True)
        for key, parameter in state.items():
            if is_adapter(stored_name(key)):
                mean, std = (1, 0.1) if "magnitude" in key else (0, 0.05)
                state[key] = drawn.setdefault(id(parameter), mean + std * torch.randn(parameter.shape))
        self.network.load_state_dict(state, assign=True)
        self.network.eval()
        self.adapters = {stored_name(key): tensor for key, tensor in state.items() if is_adapter(stored_name(key))}
        self.merged = self.merged_with(InMemoryWeights(self.adapters), self.manifest.lora.scale)

    def merged_with(self, adapters, scale=1.0):
        return tensors_of(MergedLora(ChainedWeights(adapters, InMemoryWeights(self.base)), scale))

    def export(self, layout, out=None, *, whole=None):
        """Export as `runner export` does. With `whole`, export those weights as a full fine-tune."""
        manifest = self.manifest if whole is None else self.manifest.model_copy(update={"lora": None})
        exporter, out = ExporterSpec.of(layout), self.folder / (out or layout + ".safetensors" * (layout == "comfyui"))
        exporter.require_fit(manifest)
        tensors = whole or (self.adapters if exporter.takes_adapters(manifest) else self.merged)
        exporter.write(InMemoryWeights(tensors), manifest, {}, Location.of(out))
        return out

    def imported(self, file):
        return self.model.import_adapter(open_weights(Location.of(file)))

    def assert_round_trip(self, *files, atol=1e-6):
        adapters = ChainedWeights(*map(self.imported, files))
        assert {key: meta.shape for key, meta in adapters.meta_tensors.items()} == {
            key: tensor.shape for key, tensor in self.adapters.items()
        }
        torch.testing.assert_close(self.merged_with(adapters), self.merged, atol=atol, rtol=0)
