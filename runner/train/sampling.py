"""Runs a recipe's sampler over prompts, during training and for `runner sample`."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from runner.hub.assets import Assets, RunAssets
from runner.plugin import CACHED, Dataset, GeneratedOutput, Manifest, Sampler, SamplerSpec
from runner.plugin.draws import seed_torch
from runner.storage import Location, digest
from runner.train.kernels import nondeterministic_allowed
from runner.train.loader import Loader
from runner.train.loop import Loop
from runner.train.precision import PrecisionPolicy


@dataclass(frozen=True)
class Request:
    number: int
    prompt: str
    seed: int
    sampler: Sampler

    @torch.no_grad()
    def generate(self, network: torch.nn.Module, formats: PrecisionPolicy) -> GeneratedOutput:
        seed_torch(formats.device, self.seed, "sample", self.number)
        with formats.autocast(), nondeterministic_allowed():
            return self.sampler.generate(network, self.prompt, (self.seed, self.number))

    def write(self, sample: GeneratedOutput, folder: Location) -> dict[str, Any]:
        return _write(self.number, self.prompt, sample, folder)


def _write(number: int, prompt: str, sample: GeneratedOutput, folder: Location) -> dict[str, Any]:
    """The file is named by the prompt's number, never by its text. Gives its entry for index.json."""
    (folder / (name := f"{number}{sample.suffix}")).write(sample.contents)
    return {"file": name, "prompt": prompt, "note": sample.note}


def requests(
    spec: SamplerSpec,
    prompts: Sequence[tuple[str, dict[str, Any]]],
    manifest: Manifest,
    assets: Assets,
    device: torch.device,
) -> list[Request]:
    """A prompt's own inputs fill those that the spec leaves empty. All are checked now, before any work."""
    samplers: dict[str, Sampler] = {}

    def sampler_for(inputs: dict[str, Any]) -> Sampler:
        if (key := digest(inputs)) not in samplers:
            samplers[key] = spec.model_copy(update=inputs).build(manifest, assets, device)
        return samplers[key]

    found = []
    for number, (prompt, inputs) in enumerate(prompts):
        own = {key: value for key, value in inputs.items() if key != CACHED and getattr(spec, key) is None}
        sampler = sampler_for(own)
        if listed := spec.inputs_of(number):
            sampler = sampler.with_inputs(listed) or sampler_for(own | listed)
        if CACHED in inputs:
            sampler = sampler.with_cached(inputs[CACHED])
        sampler.check(prompt)
        found.append(Request(number, prompt, spec.seed, sampler))
    for sampler in samplers.values():
        sampler.unload()
    gc.collect()
    torch.cuda.empty_cache()
    return found


def generate_on_ranks(
    loop: Loop, name: str, todo: Sequence[Request], interrupted: Callable[[], bool]
) -> Iterator[tuple[Request, GeneratedOutput]]:
    """Shares the requests among the ranks, which all call this. Each sample is yielded on one rank.

    The caller may take its time over a sample: no collective times out meanwhile.
    """
    world, networks = loop.world, loop.networks
    together = world.size if networks.materialized[name].engine.splits_weights else world.sequence.size
    for request in world.share(todo, together):
        if interrupted():
            return
        with world.without_timeout():
            if request:
                with torch.no_grad(), networks.calling([name]) as run:
                    sample = run(partial(request.generate, networks.modules[name], loop.formats))
                if world.rank % together == 0:
                    yield request, sample


def write_preview(loader: Loader, folder: Location) -> None:
    """The start of the first batch, where the data set can show its rows."""
    if type(loader.dataset).preview is Dataset.preview:
        return
    rows = loader.order.rows(0, range(min(8, loader.manifest.train.global_batch)))
    shown = filter(None, map(loader.dataset.preview, loader.samples.usable(rows)))
    (folder / "index.json").write_json([_write(n, *preview, folder) for n, preview in enumerate(shown)])


def training_requests(manifest: Manifest, dataset: Dataset, run: Location, device: torch.device) -> list[Request]:
    if (spec := manifest.sample) is None:
        return []
    prompts = [(prompt, {}) for prompt in spec.prompts] if spec.prompts else dataset.examples(spec.count)
    return requests(spec, prompts, manifest, RunAssets(dataset.assets, run), device)
