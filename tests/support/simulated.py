"""Runs code on the simulated GPU, which must be loaded before torch and so cannot share a process with other tests.

One server process loads it and does the heavy imports. Every job is then a fork of that server.
"""

import contextlib
import json
import multiprocessing
import os
import pickle
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from unittest import mock

import helpers
import ranks

from benchmarks.simulated_gpu import runtime

_FORK = multiprocessing.get_context("fork")


def require_simulator():
    if reason := runtime.missing_part():
        helpers.unavailable(reason)


@cache
def _server():
    require_simulator()
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _load)


def _load():
    runtime.stub()
    import torch

    from runner.train import hub_kernels

    hub_kernels.block_download()
    # Some imports would initialize CUDA, after which torch forbids it in a forked child.
    with mock.patch.object(torch._C, "_cuda_getDeviceCount", lambda: 0):
        import diffusers.models.transformers  # noqa: F401
        import peft  # noqa: F401
        import torchao.float8  # noqa: F401

        import runner.parallel.fsdp
        import runner.recipes.hunyuan.model
        import runner.recipes.multiview.model
        import runner.recipes.pyramid.model
        import runner.train.session  # noqa: F401


@contextlib.contextmanager
def simulating():
    from benchmarks.simulated_gpu import numerics

    os.environ.pop("DS_ACCELERATOR", None)
    yield numerics.start()
    # Under train.deterministic, torch fills new tensors with NaN from inside `empty`.
    import torch

    stray = runtime.variable("stray_launches").value
    assert not stray or torch.are_deterministic_algorithms_enabled(), f"{stray} kernels ran outside the simulation"


def on_gpu(function, *arguments, **variables):
    """Return the result of a module-level function on the simulated GPU. `variables` set the stub's, like capacity."""
    return _server().submit(_in_fork, function, arguments, variables).result()


def _in_fork(function, arguments, variables):
    def child():
        for name, value in variables.items():
            runtime.variable(name).value = value
        try:
            with simulating():
                answer = function(*arguments), None
        except BaseException as error:
            error.add_note(traceback.format_exc())
            answer = None, error
        Path(file.name).write_bytes(pickle.dumps(answer))

    with tempfile.NamedTemporaryFile() as file:
        process = _FORK.Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0, f"the simulated process ended with {process.exitcode}"
        result, error = pickle.loads(Path(file.name).read_bytes())
    if error:
        raise error
    return result


@dataclass
class Observed:
    """What the training steps did on the simulated GPU, summed over all ranks and starts."""

    waits: Counter = field(default_factory=Counter)
    """Host syncs by source line, in all steps except the first of each start."""
    operators: Counter = field(default_factory=Counter)
    """The operators that ran on the device during steps."""
    steps: int = 0
    """The number of steps in which host syncs were counted."""


@contextlib.contextmanager
def simulated_workers(**variables):
    """Give simulated GPUs to the runs that `helpers.train` and `helpers.resume` start inside this block."""
    observed = Observed()

    def run_attempt(attempt, stop, stop_after, around):
        with tempfile.TemporaryDirectory() as folder:
            rank = partial(_observing, Path(folder), around, variables)
            outcome = _server().submit(_run_ranks, attempt.run_folder, attempt.number, stop_after, rank).result()
            for record in (json.loads(file.read_text()) for file in Path(folder).iterdir()):
                observed.waits.update(record["waits"])
                observed.operators.update(record["operators"])
                observed.steps += record["steps"]
        return outcome

    with mock.patch.object(helpers, "run_attempt", run_attempt):
        yield observed


def _run_ranks(run_folder, number, stop_after, around):
    from runner.runs.attempt import Attempt

    return ranks.run_ranks(Attempt(run_folder, number), stop_after, around, context=_FORK)


@contextlib.contextmanager
def _observing(folder, around, variables):
    from runner.train.loop import Loop

    for name, value in variables.items():
        runtime.variable(name).value = value
    observed, first_steps = Observed(), {}

    def observed_call(method, loop, *arguments):
        before = mode.operators.copy()
        with runtime.counting_waits() as waits:
            result = method(loop, *arguments)
        observed.operators.update(mode.operators - before)
        if loop.steps_done > first_steps.setdefault(id(loop), loop.steps_done):
            observed.waits.update(waits)
            observed.steps += method.__name__ == "update"
        return result

    def patched(method):
        return lambda *arguments: observed_call(method, *arguments)

    steps = mock.patch.multiple(Loop, accumulate=patched(Loop.accumulate), update=patched(Loop.update))
    with simulating() as mode, steps, around():
        yield
    (folder / f"{os.getpid()}.json").write_text(json.dumps(vars(observed)))
