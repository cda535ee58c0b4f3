"""A plugin that uses each hook and protocol whose name or form has changed since release 47e6508."""

import json

import torch
from torch import nn

from runner.data.interfaces import Encoder, Measures, RowEncoder, Survey
from runner.manifest.kinds import Column, ExporterSpec, ModelSpec, ObjectiveSpec, SamplerSpec
from runner.manifest.spec import Count
from runner.parallel.pieces import Piece
from runner.train.draws import normal
from runner.train.interfaces import CACHED, Measure, Objective, Prepared, Sample, Term
from runner.train.weights.sources import Layered, Renamed, read_whole


class Constant:
    def __init__(self, name, shape, value):
        self.outlines, self.value = {name: torch.empty(shape, device="meta")}, value

    def fill(self, targets):
        for piece in targets.values():
            piece.take(Piece.whole(torch.full(piece.shape, self.value)))


class Number(Encoder):
    reads, identity = ("x",), "number"

    def encode(self, row):
        return {"x": torch.tensor([float(row["x"])])}, Measures()


class Numbers(RowEncoder):
    survey_identity = "mean"

    def __init__(self):
        self.encoders = {"number": Number()}

    def survey(self, samples):
        assert super().survey(samples).facts is None and list(samples.shelves) == ["number"]
        values = [float(samples.features("number", row)["x"]) for row in samples.training]
        return Survey(sum(sorted(values)) / len(values), {})

    def dataset(self, samples, survey):
        return Centered(samples, survey.facts)


class Centered:
    def __init__(self, samples, mean):
        self.samples, self.assets, self.notes = samples, {"mean": mean}, [f"The mean is {mean:.2f}."]

    def __getitem__(self, row):
        return self.samples.features("number", row)["x"] - self.assets["mean"]

    def examples(self, count):
        return [("from the data", {CACHED: 3.0})]

    def preview(self, row):
        return "a number", Sample(".txt", b"shown")


class Line(ModelSpec):
    default_sampler = "old_sampler"

    def build(self):
        return nn.Linear(1, 1)

    def columns(self):
        return {"x": Column("x")}

    def row_encoder(self, data, assets, device):
        return Numbers()

    def pretrained_weights(self, pins):
        return Layered(Constant("weight", (1, 1), 0.5), Constant("bias", (1,), 0.25))

    def imported(self, weights, manifest):
        return Renamed(super().imported(weights, manifest), {name.removeprefix("theirs."): name for name in weights.outlines})

    def adapted(self, weights, manifest):
        return Layered(Constant("bias", (1,), -1.0), weights) if weights.outlines else weights

    def imports(self):
        """A helper of its own, whose name is close to a hook's."""


class Fit(Objective):
    def __init__(self, slots):
        self.phases, self.calls, self.slots = {"fit": ("model", "helper")}, {"fit": ("model", "helper")}, slots

    def prepare(self, batch, slot, draws):
        x = torch.stack(batch) + 0.1 * draws.uniform("jitter")[:, None]
        return Prepared(x, {"error": len(x), "slots": 1})

    def loss(self, phase, networks, inputs, carry):
        error = networks["helper"](networks["model"](inputs)) - 2 * inputs
        return {"error": Term(error.square().sum()), "slots": Measure(torch.tensor(float(self.slots)))}


class FitSpec(ObjectiveSpec):
    def build(self, manifest):
        return Fit(manifest.train.slots)

    def further_networks(self):
        return ("helper",)

    def build_network(self, name, manifest):
        return nn.Linear(1, 1)


class Evaluate:
    def __init__(self, x):
        self.x = x

    def given(self, cached):
        return Evaluate(cached)

    def check(self, prompt):
        pass

    def unload(self):
        print("The sampler is unloaded.")

    def generate(self, network, prompt, noise_key):
        return Sample(".txt", f"{self.x} {float(network(self.x + normal((1,), noise_key))):.4f}".encode())


class EvaluateSpec(SamplerSpec):
    x: Count = 1

    def build(self, manifest, assets, device):
        return Evaluate(self.x)


class Json(ExporterSpec):
    def write(self, weights, manifest, assets, out):
        tensors = read_whole(weights, outlines=weights.outlines)
        out.write(json.dumps({name: round(float(tensor), 4) for name, tensor in sorted(tensors.items())}).encode())
