"""Runs real ranks over gloo, forked from a server process that has already done the slow imports."""

import contextlib
import io
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from runner.runs.attempt import Attempt
from runner.runs.scratch import Scratch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preload"])


def stopping_after(step):
    """Return a patch that requests a stop after this step."""
    from runner.train.callbacks import Callbacks

    after_step = Callbacks.after_step

    def stop_in_time(callbacks, steps_done, *arguments, **keywords):
        if steps_done == step:
            callbacks.stop.request()
        after_step(callbacks, steps_done, *arguments, **keywords)

    return mock.patch.object(Callbacks, "after_step", stop_in_time)


def _rank(run_folder, number, folder, environment, stop_after, around):
    from runner.train import worker

    os.environ.update(environment)
    rank, output = int(environment["RANK"]), io.StringIO()
    with stopping_after(stop_after), around(), contextlib.redirect_stdout(output):
        outcome = worker.work(Attempt(run_folder, number), Scratch(folder), rank)
    (folder / f"result-{rank}").write_bytes(pickle.dumps((outcome, output.getvalue())))
    sys.stderr.write(outcome.traceback)
    sys.stderr.flush()
    os._exit(outcome.exit_code)


def run_ranks(attempt, stop_after, around, timeout=900, context=_CONTEXT):
    """Return the outcome of the rank that ended first, and all ranks' output. Each rank runs inside `around()`."""
    size = attempt.spec.manifest.parallel.world_size
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    with tempfile.TemporaryDirectory() as name:
        folder, ranks = Path(name), []
        for rank in map(str, range(size)):
            environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            arguments = (attempt.run_folder, attempt.number, folder, environment, stop_after)
            ranks.append(context.Process(target=_rank, args=(*arguments, around)))
            ranks[-1].start()
        deadline = time.monotonic() + timeout
        try:
            for process in ranks:
                process.join(max(0, deadline - time.monotonic()))
                assert process.exitcode is not None, "a rank hangs"
        finally:
            for process in ranks:
                process.kill()
        results = [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(size)]
    outcomes = sorted((outcome for outcome, _ in results), key=lambda outcome: (outcome.echo, outcome.time))
    assert len({outcome.exit_code for outcome in outcomes if not outcome.echo}) <= 1
    return outcomes[0], "".join(output for _, output in results)
