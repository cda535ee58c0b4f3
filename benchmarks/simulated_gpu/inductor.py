"""Run torch.compile's own code on the simulated GPU, without values.

Inductor fuses and generates its kernels as for an H100, and launches them through the stub. Since they would compute
nothing there, Triton is given each kernel's signature with an empty body, which compiles many times faster.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from benchmarks.simulated_gpu import runtime


def enable() -> None:
    """Set up Triton and Inductor for the rest of this process's life."""
    library = Path(runtime.stub()._name)
    (folder := library.with_suffix("")).mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / "libcuda.so.1").symlink_to(library)
    # Empty kernels must stay out of the caches that a real GPU would read.
    os.environ.update(TRITON_CACHE_DIR=str(folder / "triton"), TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"))
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_DEFAULT_FP_FUSION="1")

    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    # Other processes would lack the patch below, and tuning needs real timings.
    config.compile_threads, config.shape_padding, config.dynamic_scale_rblock = 1, False, False
    construct: Any = CachingAutotuner.__init__

    def with_empty_body(self: Any, fn: Any, *arguments: Any, configs: list[Any], **options: Any) -> None:
        fn._unsafe_update_src(re.sub(r"\):\n.*", "):\n    pass\n", fn.src, count=1, flags=re.DOTALL))
        construct(self, fn, *arguments, configs=configs[:1], **options)

    CachingAutotuner.__init__ = with_empty_body  # type: ignore[assignment,method-assign]
