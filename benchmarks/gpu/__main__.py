"""python -m benchmarks.gpu [--tiny] [PART...]. Each part is meant to take under 10 minutes."""

import contextlib
import gc
import sys

import torch

from benchmarks.gpu import checks, figures
from runner.parallel.world import choose_device

PARTS = {
    "formats": checks.formats,
    "resume": checks.resume,
    "bf16": figures.bf16,
    "fp8": figures.fp8,
    "estimate": figures.estimate,
    "hunyuan": figures.hunyuan,
}


def main(*arguments: str) -> int:
    tiny, names = "--tiny" in arguments, [argument for argument in arguments if argument != "--tiny"]
    if unknown := set(names) - PARTS.keys():
        sys.exit(f"There is no part {min(unknown)}. Choose from: {', '.join(PARTS)}.")
    if not tiny and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. --tiny runs the same code on the CPU, where it measures nothing of use.")
    device = choose_device("cpu" if tiny else "cuda")
    print("Tiny sizes on the CPU: no figure is a GPU's." if tiny else torch.cuda.get_device_name(device))
    # Generating CPU kernels would take minutes, and show nothing of a GPU's.
    with torch.compiler.set_stance(force_backend="aot_eager") if tiny else contextlib.nullcontext():
        for name in names or PARTS:
            for line in PARTS[name](device):
                print(line, flush=True)
                if line.startswith(checks.WRONG):
                    return 1
            gc.collect()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
