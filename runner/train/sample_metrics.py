"""Generates samples for held-out rows and computes the metrics of `[eval.metrics]` on them."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from runner.data.progress import Progress
from runner.errors import UserError
from runner.hub.assets import Assets
from runner.plugin import CACHED, EvalSample, GeneratedOutput, SamplerSpec
from runner.storage import Location
from runner.train.kernels import nondeterministic_allowed
from runner.train.loader import Loader
from runner.train.loop import Loop
from runner.train.sampling import Request, generate_on_ranks, requests

_BATCH = 8

Entry = dict[str, Any]
"""Of one sample: its `number`, the `ratios` of its scores, and what is shown to the user."""


class SampleEvaluation:
    def __init__(self, loader: Loader, assets: Assets) -> None:
        """`assets` are those of the weights. Every mistake that can be found without them is raised now."""
        manifest, device = loader.manifest, loader.world.device
        assert manifest.eval
        self._index, held_out = loader.samples.index, loader.samples.held_out
        # Evenly spaced, since the held-out rows are sorted by bucket.
        places = np.linspace(0, len(held_out) - 1, min(len(held_out), manifest.eval.samples)).round().astype(int)
        self._rows = list(loader.samples.usable(held_out[places].tolist()))
        examples = [example for row in self._rows if (example := loader.dataset.example(row))]
        if len(examples) < len(self._rows):
            raise UserError(f'eval.metrics: the data set of a "{manifest.model.type}" model has no example(row).')

        spec = manifest.sample or SamplerSpec.of(manifest.model.default_sampler)
        # The rows decide these inputs, whatever [sample] says.
        cleared: dict[str, Any] = {key: None for _, inputs in examples for key in inputs if key != CACHED}
        spec = spec.model_copy(update=cleared | {key: [] for key in spec.per_prompt})
        self._requests = requests(spec, examples, manifest, assets, device)
        self.names = [name for metric in manifest.eval.metrics.values() for name in metric.names(manifest)]
        self._metrics = [metric.build(manifest, assets, device) for metric in manifest.eval.metrics.values()]

    @property
    def count(self) -> int:
        return len(self._requests)

    def unload(self) -> None:
        for metric in self._metrics:
            metric.unload()
        gc.collect()
        torch.cuda.empty_cache()

    def run(
        self, loop: Loop, network: str, interrupted: Callable[[], bool], out: Location | None = None
    ) -> dict[str, float]:
        """All ranks call this together. With `out`, the samples and an index.json of their scores are written there."""
        entries: list[Entry] = []
        batch: list[tuple[Request, GeneratedOutput]] = []
        progress = Progress("Process 1 has scored", "samples", self.count if loop.world.size == 1 else None)
        for pair in generate_on_ranks(loop, network, self._requests, interrupted):
            batch.append(pair)
            if len(batch) == _BATCH:
                entries += self._scored(batch, out)
                batch = []
                if loop.world.is_main:
                    progress.add(_BATCH)
        if interrupted():
            return {}
        with loop.world.without_timeout():
            entries += self._scored(batch, out)
        self.unload()
        # Sorted, so that the sums do not depend on the number of ranks.
        entries = sorted((e for own in loop.world.gather(entries) for e in own), key=lambda entry: entry["number"])
        if out and loop.world.is_main:
            (out / "index.json").write_json([self._shown(entry) for entry in entries])
        return {f"eval/{name}": _ratio(entries, name) for name in self.names}

    @torch.no_grad()
    def _scored(self, batch: list[tuple[Request, GeneratedOutput]], out: Location | None) -> list[Entry]:
        given = [EvalSample(r.number, r.prompt, sample, self._index[self._rows[r.number]]) for r, sample in batch]
        entries: list[Entry] = [
            {"number": request.number, "ratios": {}, "shown": request.write(sample, out) if out else {}}
            for request, sample in batch
        ]
        for metric in self._metrics if batch else ():
            with nondeterministic_allowed():
                scores = metric.score(given)
            for entry, score in zip(entries, scores, strict=True):
                entry["ratios"] |= score.ratios
                entry["shown"] |= score.details
        return entries

    def _shown(self, entry: Entry) -> dict[str, Any]:
        figures = {name: value for name in self.names if math.isfinite(value := _ratio([entry], name))}
        return entry["shown"] | {"row": self._index.label(self._rows[entry["number"]])} | figures


def _ratio(entries: list[Entry], name: str) -> float:
    """Not a number if no sample has this figure."""
    pairs = [entry["ratios"][name] for entry in entries if name in entry["ratios"]]
    count = sum(denominator for _, denominator in pairs)
    return sum(numerator for numerator, _ in pairs) / count if count else math.nan
