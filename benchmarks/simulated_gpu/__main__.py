"""Run a command so that all of its Python processes see simulated GPUs.

    python -m benchmarks.simulated_gpu COMMAND...

There are eight GPUs, unless the environment variable SIMULATED_GPUS gives another number.
"""

import os
import sys
from pathlib import Path


def environment() -> dict[str, str]:
    """Return environment variables under which Python enables the simulator, through site/sitecustomize.py."""
    here = Path(__file__).parent
    path = [str(here / "site"), str(here.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    # Triton cannot be simulated, so torch.compile is disabled and everything runs eagerly.
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), "TORCH_COMPILE_DISABLE": "1"}


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.execvpe(sys.argv[1], sys.argv[1:], environment())
