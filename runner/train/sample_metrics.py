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
from runner.train.sampling import SampleRequest, build_requests, generate_on_ranks

_SCORING_BATCH_SIZE = 8

Entry = dict[str, Any]
"""One sample's result: its `number`, its scores as `ratios`, and under `shown` what index.json lists."""


class SampleEvaluation:
    """Generates a sample for each of `eval.samples` held-out rows, and scores the samples."""

    def __init__(self, loader: Loader, assets: Assets) -> None:
        """`assets` belong to the evaluated weights. Any error that can be found without the weights is raised here."""
        manifest, device = loader.manifest, loader.world.device
        assert manifest.eval
        self._index, held_out = loader.data.index, loader.data.held_out
        # Evenly spaced, since the held-out rows are sorted by bucket.
        positions = np.linspace(0, len(held_out) - 1, min(len(held_out), manifest.eval.samples)).round().astype(int)
        self._rows = list(loader.data.usable(held_out[positions].tolist()))
        examples = [example for row in self._rows if (example := loader.dataset.example(row))]
        if len(examples) < len(self._rows):
            raise UserError(f'eval.metrics: the dataset of a "{manifest.model.type}" model has no example(row).')

        spec = manifest.sample or SamplerSpec.of(manifest.model.default_sampler)
        # These inputs come from the rows, whatever [sample] says.
        cleared: dict[str, Any] = {key: None for _, inputs in examples for key in inputs if key != CACHED}
        spec = spec.model_copy(update=cleared | {key: [] for key in spec.per_prompt})
        self._requests = build_requests(spec, examples, manifest, assets, device)
        self.names = [name for metric in manifest.eval.metrics.values() for name in metric.names(manifest)]
        self._metrics = [metric.build(manifest, assets, device) for metric in manifest.eval.metrics.values()]

    @property
    def count(self) -> int:
        return len(self._requests)

    def unload(self) -> None:
        """Free the models that the metrics have loaded."""
        for metric in self._metrics:
            metric.unload()
        gc.collect()
        torch.cuda.empty_cache()

    def run(
        self, loop: Loop, network: str, interrupted: Callable[[], bool], out: Location | None = None
    ) -> dict[str, float]:
        """Return the `eval/` metrics, or nothing if interrupted. All ranks call this together.

        If `out` is given, the samples and an index.json of their scores are written there.
        """
        entries: list[Entry] = []
        batch: list[tuple[SampleRequest, GeneratedOutput]] = []
        progress = Progress("Process 1 has scored", "samples", self.count if loop.world.size == 1 else None)
        for pair in generate_on_ranks(loop, network, self._requests, interrupted):
            batch.append(pair)
            if len(batch) == _SCORING_BATCH_SIZE:
                entries += self._score(batch, out)
                batch = []
                if loop.world.is_main:
                    progress.add(_SCORING_BATCH_SIZE)
        if interrupted():
            return {}
        with loop.world.without_timeout():
            entries += self._score(batch, out)
        self.unload()
        # Sorted, so that the sums do not depend on the number of ranks.
        entries = sorted(
            (entry for rank_entries in loop.world.gather(entries) for entry in rank_entries),
            key=lambda entry: entry["number"],
        )
        if out and loop.world.is_main:
            (out / "index.json").write_json([self._index_entry(entry) for entry in entries])
        return {f"eval/{name}": _ratio(entries, name) for name in self.names}

    @torch.no_grad()
    def _score(self, batch: list[tuple[SampleRequest, GeneratedOutput]], out: Location | None) -> list[Entry]:
        eval_samples = [
            EvalSample(request.number, request.prompt, sample, self._index[self._rows[request.number]])
            for request, sample in batch
        ]
        entries: list[Entry] = [
            {"number": request.number, "ratios": {}, "shown": request.write(sample, out) if out else {}}
            for request, sample in batch
        ]
        for metric in self._metrics if batch else ():
            with nondeterministic_allowed():
                scores = metric.score(eval_samples)
            for entry, score in zip(entries, scores, strict=True):
                entry["ratios"] |= score.ratios
                entry["shown"] |= score.details
        return entries

    def _index_entry(self, entry: Entry) -> dict[str, Any]:
        scores = {name: value for name in self.names if math.isfinite(value := _ratio([entry], name))}
        return entry["shown"] | {"row": self._index.label(self._rows[entry["number"]])} | scores


def _ratio(entries: list[Entry], name: str) -> float:
    """Return the sum of a metric's numerators over the sum of its denominators, or NaN if no sample has it."""
    pairs = [entry["ratios"][name] for entry in entries if name in entry["ratios"]]
    count = sum(denominator for _, denominator in pairs)
    return sum(numerator for numerator, _ in pairs) / count if count else math.nan
