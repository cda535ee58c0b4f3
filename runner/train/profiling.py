"""Runs torch's profiler over the steps that `log.profile` names."""

from __future__ import annotations

import gzip
import tempfile
from pathlib import Path

import torch

from runner.storage import Location


class ProfilerWindow:
    """Records a Chrome trace from the first of `steps` to the second. With no steps it does nothing."""

    def __init__(self, steps: list[int], folder: Location) -> None:
        self._steps, self._folder = steps, folder
        self._profiler: torch.profiler.profile | None = None

    def update(self, steps_done: int) -> None:
        """Start or stop the profiler if it is time to. Call this between steps."""
        if not self._steps:
            return
        if steps_done >= self._steps[1]:
            self.close()
        elif self._profiler is None and steps_done >= self._steps[0] - 1:
            self._profiler = torch.profiler.profile()
            self._profiler.start()

    def close(self) -> None:
        """Stop the profiler if it is running, and write the trace."""
        if (profiler := self._profiler) is None:
            return
        self._profiler, file = None, self._folder / f"steps-{self._steps[0]}-{self._steps[1]}.json.gz"
        profiler.stop()
        try:
            with tempfile.TemporaryDirectory() as folder:
                profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
                file.write(gzip.compress(trace.read_bytes(), compresslevel=1))
            print(f"The profile is in {file}.")
        except OSError as error:
            print(f"The profile could not be written: {error}")
