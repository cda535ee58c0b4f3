"""Run two training steps of each manifest in manifests/full/ at its published size, as rank 0. See docs/gpu.md.

    python -m benchmarks.full_size [--real] [MANIFEST...] [--set KEY=VALUE]...

Exits with 1 if a manifest misses a target. Without --real the GPU is simulated, and no values are computed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.published_configs import LANGUAGE_MODELS, PIPELINES, write_configs
from benchmarks.simulated_gpu import runtime
from runner.manifest.resolve import resolve
from runner.plugin.config.launch import size_in_bytes

FOLDER = Path(__file__).parents[1] / "manifests/full"
MAX_RESERVED, ESTIMATE_TOLERANCE = 0.9, 0.1
HEADER = (
    "| Manifest | Strategy | GPU GiB | Peak | Reserved | Estimate | Syncs | Attention | Step s |\n" + "|---" * 9 + "|"
)


@dataclass(frozen=True)
class Row:
    """The measurements of one manifest, printed as a Markdown table row. Sizes are in bytes."""

    name: str
    strategy: str
    gpu: int
    peak: int
    reserved: int
    estimate: float
    waits: dict[str, int]
    """The number of host-device synchronizations in the second step, by the source line that caused them."""
    attention: list[str]
    gathered: int
    """The bytes that FSDP all-gathers in one step."""
    reduced: int
    """The bytes that FSDP reduces in one step."""
    seconds: float | None
    """The time of one step. None on the simulated GPU."""

    def misses(self) -> list[str]:
        """Return a message for each target that the manifest misses."""
        targets = {
            f"reserves over {MAX_RESERVED:.0%} of the GPU": self.reserved <= MAX_RESERVED * self.gpu,
            f"has a memory estimate more than {ESTIMATE_TOLERANCE:.0%} off": abs(self.estimate / self.peak - 1)
            <= ESTIMATE_TOLERANCE,
            f"synchronizes with the host: {self.waits}": not self.waits,
            "uses the math attention kernel": "math" not in self.attention,
        }
        return [f"{self.name} {text}" for text, met in targets.items() if not met]

    def __str__(self) -> str:
        sizes = [f"{self.gpu / 2**30:.0f}", f"{self.peak / 2**30:.1f}", f"{self.reserved / 2**30:.1f}"]
        cells = [self.name, self.strategy, *sizes, f"{self.estimate / self.peak - 1:+.1%}", sum(self.waits.values())]
        cells += [", ".join(self.attention), "" if self.seconds is None else f"{self.seconds:.2f}"]
        return f"| {' | '.join(map(str, cells))} |"


def measure(file: Path, settings: Sequence[str] = (), *, real: bool = False) -> Row:
    """Measure one manifest in a new process, so that the CUDA allocator starts empty."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, file, list(settings), real).result()


def _measure(file: Path, settings: list[str], real: bool) -> Row:
    # torch.compile needs Triton, which cannot be simulated.
    settings = settings if real else [*settings, "train.compile=false"]
    manifest = resolve(file, settings).manifest
    gpu = size_in_bytes(manifest.resources.gpu_memory or "80Gi")
    if not real:
        runtime.variable("without_values").value = True
        # With ample capacity, a step that would not fit reports its peak instead of running out of memory.
        runtime.variable("capacity").value = 1 << 40
    from benchmarks.full_size_step import step_as_rank_0

    with tempfile.TemporaryDirectory() as configs:
        if (repository := getattr(manifest.model, "pretrained", None)) in PIPELINES | LANGUAGE_MODELS:
            write_configs(repository, Path(configs))
            manifest = resolve(file, [*settings, f"model.pretrained={configs}"]).manifest
        return step_as_rank_0(file.stem, manifest, gpu, real=real)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifests", nargs="*", help="names in manifests/full/, or paths; default: all")
    parser.add_argument("--real", action="store_true", help="use this machine's first GPU")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    files = [Path(name) if name.endswith(".toml") else FOLDER / f"{name}.toml" for name in arguments.manifests]
    print(HEADER, flush=True)
    rows = []
    for file in files or sorted(FOLDER.glob("*.toml")):
        rows.append(measure(file, arguments.set, real=arguments.real))
        print(rows[-1], flush=True)
    for row in rows:
        if row.gathered:
            print(f"{row.name}: a step gathers {row.gathered / 1e9:.1f} GB and reduces {row.reduced / 1e9:.1f} GB")
    misses = [miss for row in rows for miss in row.misses()]
    print(*misses, sep="\n")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
