"""Measure whether the host can keep an H100 busy, for each manifest in manifests/full/. See docs/gpu.md.

    python -m benchmarks.host_time [MANIFEST...] [--set KEY=VALUE]...

The GPU is simulated. Blocks are compiled for it if the manifest says so. Exits with 1 if a manifest misses a target.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import full_size
from benchmarks.full_size import MAX_RESERVED
from benchmarks.simulated_gpu import inductor

PEAK_TFLOPS, MFU, MAX_RATIO = 989, 0.45, 0.5
HEADER = "| Manifest | GPU s | Eager ratio | Compiled ratio | Launches | Reserved GiB | Graphs | Breaks | Recompiles |"
HEADER += "\n" + "|---" * 9 + "|"


@dataclass(frozen=True)
class Compilation:
    """What torch.compile did over batches of changing shapes."""

    graphs: int
    """The graphs that were compiled until every bucket had been seen once."""
    breaks: dict[str, int]
    """The graph breaks, by reason."""
    recompiles: int
    """The graphs that were compiled after that."""


@dataclass(frozen=True)
class Timing:
    """One step's CPU time, its kernel launches, and the peak of the bytes that the CUDA allocator reserves."""

    seconds: float
    launches: int
    reserved: int


@dataclass(frozen=True)
class Row:
    """The measurements of one manifest on rank 0, printed as a Markdown table row."""

    name: str
    gpu: int
    gpu_seconds: float
    eager: Timing
    as_set: Timing
    """With the manifest's own `train.compile`. If that is off, this is `eager` itself."""
    compilation: Compilation

    def misses(self) -> list[str]:
        """Return a message for each target that the manifest misses."""
        found, step = self.compilation, self.as_set
        targets = {
            f"needs the host for over {MAX_RATIO} of its GPU time": step.seconds <= MAX_RATIO * self.gpu_seconds,
            f"reserves over {MAX_RESERVED:.0%} of the GPU": step.reserved <= MAX_RESERVED * self.gpu,
            f"has graph breaks: {found.breaks}": not found.breaks,
            "recompiles; TORCH_LOGS=recompiles says why": not found.recompiles,
        }
        return [f"{self.name} {text}" for text, met in targets.items() if not met]

    def __str__(self) -> str:
        found, step = self.compilation, self.as_set
        eager, as_set = (f"{timing.seconds / self.gpu_seconds:.2f}" for timing in (self.eager, step))
        cells = [self.name, f"{self.gpu_seconds:.2f}", eager, "" if step is self.eager else as_set, step.launches]
        cells += [f"{step.reserved / 2**30:.1f}", found.graphs, sum(found.breaks.values()), found.recompiles]
        return f"| {' | '.join(map(str, cells))} |"


def measure(file: Path, settings: Sequence[str] = ()) -> Row:
    """Measure one manifest in a new process."""
    return full_size.in_new_process(_measure, file, list(settings))


def _measure(file: Path, settings: list[str]) -> Row:
    full_size.simulate_without_values()
    inductor.enable()
    from benchmarks.host_time_step import time_steps

    with full_size.offline_manifest(file, [*settings, f"resources.peak_tflops={PEAK_TFLOPS}"]) as manifest:
        return time_steps(file.stem, manifest)


def main() -> int:
    arguments, misses = full_size.parser_of(__doc__).parse_args(), []
    print(HEADER, flush=True)
    for file in arguments.files:
        print(row := measure(file, arguments.set), flush=True)
        misses += row.misses()
    print(*misses, sep="\n")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
