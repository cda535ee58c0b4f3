"""Python runs this at startup. It enables the simulated GPU if and when the process imports torch."""

import importlib.util
import os
import sys

from benchmarks.simulated_gpu import runtime


class TorchFinder:
    """An import hook that loads the CUDA stub just before torch, and starts the dispatch mode just after."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or "torch" in sys.modules:
            return None
        runtime.variable("device_count").value = int(os.environ.get("SIMULATED_GPUS", 8))
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)
        load = spec.loader.exec_module

        def load_and_simulate(module):
            load(module)
            from benchmarks.simulated_gpu import numerics

            numerics.start()

        spec.loader.exec_module = load_and_simulate
        return spec


sys.meta_path.insert(0, TorchFinder())
