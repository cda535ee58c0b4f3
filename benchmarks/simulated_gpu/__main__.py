"""python -m benchmarks.simulated_gpu COMMAND...: runs a command whose Python processes all find simulated GPUs.

There are eight, or as many as the variable SIMULATED_GPUS says.
"""

import os
import sys
from pathlib import Path


def environment() -> dict[str, str]:
    here = Path(__file__).parent
    path = [str(here / "site"), str(here.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    # Triton cannot be simulated, so what would be compiled runs eagerly.
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), "TORCH_COMPILE_DISABLE": "1"}


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.execvpe(sys.argv[1], sys.argv[1:], environment())
