"""python -m benchmarks.gpu [--tiny] [PART...]. Each part is meant to take under 10 minutes."""

import contextlib
import gc
import sys

import torch

from benchmarks.gpu import figures
from runner.diagnostics.checks import CHECKS, run_checks
from runner.distributed.devices import choose_device

FIGURES = {"bf16": figures.bf16, "fp8": figures.fp8, "estimate": figures.estimate, "hunyuan": figures.hunyuan}
PARTS = [*CHECKS, *FIGURES]


def main(*arguments: str) -> int:
    tiny, names = "--tiny" in arguments, [argument for argument in arguments if argument != "--tiny"]
    if unknown := set(names) - set(PARTS):
        sys.exit(f"There is no part {min(unknown)}. Choose from: {', '.join(PARTS)}.")
    if not tiny and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. --tiny runs the same code on the CPU, where it measures nothing of use.")
    device = choose_device("cpu" if tiny else "cuda")
    print("Tiny sizes on the CPU: no figure is a GPU's." if tiny else torch.cuda.get_device_name(device))
    names, failed = names or PARTS, False
    for result in run_checks([name for name in names if name in CHECKS], device, tiny=tiny):
        print(result, flush=True)
        failed |= result.verdict == "WRONG"
    if failed:
        return 1
    # Generating CPU kernels would take minutes, and show nothing of a GPU's.
    with torch.compiler.set_stance(force_backend="aot_eager") if tiny else contextlib.nullcontext():
        for name in filter(FIGURES.__contains__, names):
            for line in FIGURES[name](device):
                print(line, flush=True)
            gc.collect()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
