"""Runs of the "layered" toy recipe, adapter files for it, and what its network should compute with them."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from helpers import TOY, train, write_numbers
from layered import Network
from safetensors.torch import load_file, save_file

from runner.runs.store import Store
from runner.train import tasks

PROMPT = "-1 0.3 2"


@dataclass
class Layered:
    """A folder with a manifest, its data, its pretrained weights and a run store."""

    folder: Path

    def __post_init__(self):
        write_numbers(self.folder)
        torch.manual_seed(0)
        self.base, self.store = Network().state_dict(), Store(self.folder / "runs")
        pretrained = self.file("base", self.base)
        text = TOY.replace('type = "toy"', f'type = "layered"\npretrained = "{pretrained}"', 1)
        text = (
            text.replace("steps = 10", "steps = 3").replace("every = 4", "every = 2").replace("batch = 3", "batch = 6")
        )
        self.manifest = self.folder / "layered.toml"
        self.manifest.write_text(f'{text}trackers = []\n[sample]\nprompts = ["{PROMPT}"]\nweights = "live"\n')

    def train(self, *settings, **keywords):
        return train(self.store, self.manifest, *settings, **keywords)

    def file(self, name, tensors):
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, path := self.folder / f"{name}.safetensors")
        return path

    def lora(self, ranks):
        """Return random LoRA matrices of these ranks, by layer, and the base weights with B · A added."""
        torch.manual_seed(1)
        tensors, merged = {}, dict(self.base)
        for layer, rank in ranks.items():
            rows, *rest = (weight := self.base[f"{layer}.weight"]).shape
            down, up = torch.randn(rank, *rest) / 8, torch.randn(rows, rank, *[1] * (len(rest) - 1)) / 8
            tensors |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
            merged[f"{layer}.weight"] = weight + torch.tensordot(up.flatten(1), down, 1)
        return tensors, merged

    def exported(self, run, which="live"):
        tasks.export(run.folder.uri, None, "safetensors", which, str(file := self.folder / f"{run.id}-{which}"))
        return load_file(file)


def outputs(weights):
    """Return what the plain network computes for the prompt with these weights."""
    network = Network()
    network.load_state_dict(weights)
    return network(torch.tensor([[float(word)] for word in PROMPT.split()])).flatten().tolist()


def last_sample(run):
    return json.loads((run.samples / run.samples.names()[-1] / "0.json").read())
