"""The toy recipe with every kind of layer that an adapter can go on. It reads adapter files in runner's own names."""

from toy_specs import ToyModel

from runner.plugin import SamplerSpec


class LayeredModel(ToyModel):
    default_sampler = "layered"
    blocks_use_autocast = True

    pretrained: str | None = None

    def build(self):
        from layered import Network

        return Network()

    def repeated_blocks(self, network):
        return list(network.blocks)

    def pretrained_weights(self, revisions):
        from runner.hub.files import open_weights
        from runner.storage import Location

        return self.pretrained and open_weights(Location.of(revisions.file(self.pretrained, None, "")[0]))

    def adapter_of(self, layer):
        block, _, name = layer.rpartition(".")
        return {"q": f"{block}.qk", "k": f"{block}.qk", "out": layer}.get(name)

    def import_adapter(self, weights):
        from runner.hub.lora import is_adapter

        return weights if any(map(is_adapter, weights.meta_tensors)) else None

    def largest_sample(self, data):
        import torch

        return torch.ones(1)


class LayeredSampler(SamplerSpec):
    scale: float = 1.0

    def build(self, manifest, assets, device):
        from layered import Outputs

        return Outputs(self.scale, device)
