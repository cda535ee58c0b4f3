"""Run two training steps of each manifest in manifests/full/ at its published size, as rank 0. See docs/gpu.md.

    python -m benchmarks.full_size [--real] [MANIFEST...] [--set KEY=VALUE]...

Exits with 1 if a manifest misses a target. Without --real the GPU is simulated, and no values are computed.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.published_configs import LANGUAGE_MODELS, PIPELINES, write_configs
from benchmarks.simulated_gpu import runtime
from runner.manifest.resolve import resolve
from runner.plugin import Manifest
from runner.plugin.config.launch import size_in_bytes

T = TypeVar("T")
FOLDER = Path(__file__).parents[1] / "manifests/full"
MAX_RESERVED, ESTIMATE_TOLERANCE, MAX_GATHERED = 0.9, 0.1, 1.1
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
    least_gathered: int
    """The fewest that its sharding allows, with all weights in 16 bits. It is 0 without FSDP."""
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
            f"gathers over {MAX_GATHERED} times the minimum": self.gathered <= MAX_GATHERED * self.least_gathered,
        }
        return [f"{self.name} {text}" for text, met in targets.items() if not met]

    def __str__(self) -> str:
        sizes = [f"{self.gpu / 2**30:.0f}", f"{self.peak / 2**30:.1f}", f"{self.reserved / 2**30:.1f}"]
        cells = [self.name, self.strategy, *sizes, f"{self.estimate / self.peak - 1:+.1%}", sum(self.waits.values())]
        cells += [", ".join(self.attention), "" if self.seconds is None else f"{self.seconds:.2f}"]
        return f"| {' | '.join(map(str, cells))} |"


def in_new_process(work: Callable[..., T], *arguments: Any) -> T:
    """Call `work` in a process that has not imported torch, and whose CUDA allocator starts empty."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def simulate_without_values() -> None:
    """Load the simulated GPU, with kernels and copies that do nothing."""
    runtime.variable("without_values").value = True
    # With ample capacity, a step that would not fit reports its peak instead of running out of memory.
    runtime.variable("capacity").value = 1 << 40
    from runner.train.hub_kernels import block_download

    block_download()


@contextlib.contextmanager
def offline_manifest(file: Path, settings: Sequence[str]) -> Iterator[Manifest]:
    """Resolve a manifest, with the configs of `published_configs` in place of its hub repository."""
    manifest = resolve(file, settings).manifest
    with tempfile.TemporaryDirectory() as configs:
        if (repository := getattr(manifest.model, "pretrained", None)) in PIPELINES | LANGUAGE_MODELS:
            write_configs(repository, Path(configs))
            manifest = resolve(file, [*settings, f"model.pretrained={configs}"]).manifest
        yield manifest


def gpu_bytes(manifest: Manifest) -> int:
    return size_in_bytes(manifest.resources.gpu_memory or "80Gi")


def measure(file: Path, settings: Sequence[str] = (), *, real: bool = False) -> Row:
    """Measure one manifest in a new process."""
    return in_new_process(_measure, file, list(settings), real)


def _measure(file: Path, settings: list[str], real: bool) -> Row:
    if not real:
        simulate_without_values()
        # The estimate is that of eager blocks. benchmarks/host_time.py measures compiled ones.
        settings = [*settings, "train.compile=false"]
    from benchmarks.full_size_step import step_as_rank_0

    with offline_manifest(file, settings) as manifest:
        return step_as_rank_0(file.stem, manifest, gpu_bytes(manifest), real=real)


def parser_of(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the manifests to measure, as `files`, and of their settings, as `set`."""

    def file(name: str) -> Path:
        return Path(name) if name.endswith(".toml") else FOLDER / f"{name}.toml"

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    everything, text = sorted(FOLDER.glob("*.toml")), "names in manifests/full/, or paths; default: all"
    parser.add_argument("files", nargs="*", type=file, default=everything, metavar="MANIFEST", help=text)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def main() -> int:
    parser = parser_of(__doc__)
    parser.add_argument("--real", action="store_true", help="use this machine's first GPU")
    arguments = parser.parse_args()
    print(HEADER, flush=True)
    rows = []
    for file in arguments.files:
        rows.append(measure(file, arguments.set, real=arguments.real))
        print(rows[-1], flush=True)
    for row in rows:
        if row.gathered:
            gathers = f"{row.gathered / 1e9:.1f} GB ({row.gathered / row.least_gathered:.3f} times the minimum)"
            print(f"{row.name}: a step gathers {gathers} and reduces {row.reduced / 1e9:.1f} GB")
    misses = [miss for row in rows for miss in row.misses()]
    print(*misses, sep="\n")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
