"""Runs a recipe's sampler over prompts, during training and for `runner sample`."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from runner.hub.assets import Assets, RunAssets
from runner.models.helper_adapter import helper_disabled
from runner.models.precision import PrecisionPolicy
from runner.plugin import CACHED, Dataset, GeneratedOutput, Manifest, Sampler, SamplerSpec
from runner.plugin.draws import seed_torch
from runner.storage import Location, digest
from runner.train.kernels import nondeterministic_allowed
from runner.train.loader import Loader
from runner.train.loop import Loop


@dataclass(frozen=True)
class SampleRequest:
    """One prompt to generate a sample for, with the sampler that is set up for it."""

    number: int
    prompt: str
    seed: int
    sampler: Sampler

    @torch.no_grad()
    def generate(self, network: torch.nn.Module, precision: PrecisionPolicy) -> GeneratedOutput:
        seed_torch(precision.device, self.seed, "sample", self.number)
        with precision.autocast(), nondeterministic_allowed(), helper_disabled(network):
            return self.sampler.generate(network, self.prompt, (self.seed, self.number))

    def write(self, sample: GeneratedOutput, folder: Location) -> dict[str, Any]:
        return _write(self.number, self.prompt, sample, folder)


def _write(number: int, prompt: str, sample: GeneratedOutput, folder: Location) -> dict[str, Any]:
    """Write a sample and return its entry for index.json. The file is named by number, never by the prompt's text."""
    (folder / (name := f"{number}{sample.suffix}")).write(sample.contents)
    return {"file": name, "prompt": prompt, "note": sample.note}


def build_requests(
    spec: SamplerSpec,
    prompts: Sequence[tuple[str, dict[str, Any]]],
    manifest: Manifest,
    assets: Assets,
    device: torch.device,
) -> list[SampleRequest]:
    """Check all prompts and return a request for each, with the samplers' encoders unloaded again.

    Each prompt comes with its own sampler inputs, which fill in those that `spec` leaves unset.
    """
    samplers: dict[str, Sampler] = {}

    def sampler_for(inputs: dict[str, Any]) -> Sampler:
        if (key := digest(inputs)) not in samplers:
            samplers[key] = spec.model_copy(update=inputs).build(manifest, assets, device)
        return samplers[key]

    requests = []
    for number, (prompt, inputs) in enumerate(prompts):
        overrides = {key: value for key, value in inputs.items() if key != CACHED and getattr(spec, key) is None}
        sampler = sampler_for(overrides)
        if per_prompt := spec.inputs_of(number):
            sampler = sampler.with_inputs(per_prompt) or sampler_for(overrides | per_prompt)
        if CACHED in inputs:
            sampler = sampler.with_cached(inputs[CACHED])
        sampler.check(prompt)
        requests.append(SampleRequest(number, prompt, spec.seed, sampler))
    for sampler in samplers.values():
        sampler.unload()
    gc.collect()
    torch.cuda.empty_cache()
    return requests


def generate_on_ranks(
    loop: Loop, name: str, requests: Sequence[SampleRequest], interrupted: Callable[[], bool]
) -> Iterator[tuple[SampleRequest, GeneratedOutput]]:
    """Divide the requests among the ranks, and yield each sample on exactly one rank. All ranks call this together.

    No collective times out while the caller processes a sample.
    """
    world, networks = loop.world, loop.networks
    ranks_per_sample = world.size if networks.materialized[name].engine.splits_weights else world.sequence.size
    for request in world.share(requests, ranks_per_sample):
        if interrupted():
            return
        with world.without_timeout():
            if request:
                with torch.no_grad(), networks.calling([name]) as run:
                    sample = run(partial(request.generate, networks.modules[name], loop.precision))
                if world.rank % ranks_per_sample == 0:
                    yield request, sample


def write_preview(loader: Loader, folder: Location) -> None:
    """Write previews of the first rows of the first batch, if the dataset implements `preview`."""
    if type(loader.dataset).preview is Dataset.preview:
        return
    rows = loader.order.rows(0, range(min(8, loader.manifest.train.global_batch)))
    previews = filter(None, map(loader.dataset.preview, loader.data.usable(rows)))
    (folder / "index.json").write_json([_write(n, *preview, folder) for n, preview in enumerate(previews)])


def training_requests(manifest: Manifest, dataset: Dataset, run: Location, device: torch.device) -> list[SampleRequest]:
    """Return the requests of `[sample]`: its prompts, or else examples from the dataset."""
    if (spec := manifest.sample) is None:
        return []
    prompts = [(prompt, {}) for prompt in spec.prompts] if spec.prompts else dataset.examples(spec.count)
    return build_requests(spec, prompts, manifest, RunAssets(dataset.assets, run), device)
