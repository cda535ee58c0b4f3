"""Entry point of the `runner` command.

To keep the commands fast, nothing that this module imports may import torch.
"""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from runner.cli import check, cleanup, download, listing, new, prepare, runs, tools, training, weights
from runner.cli.options import Runs
from runner.credentials import redact
from runner.errors import RunnerError, exit_code_of
from runner.runs.run import STORE_WAS_GIVEN
from runner.streams import ignore_closed_output

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (
    *(new.new, training.launch, training.resume, training.fork),
    *(check.check, prepare.prepare, training.image, training.job),
    *(listing.ls, runs.status, runs.logs, runs.stop, runs.wait, cleanup.rm, cleanup.gc, runs.metrics),
    *(weights.sample, weights.export, download.download, tools.report, tools.schema, tools.doctor),
):
    app.command()(command)
app.command("eval")(weights.evaluate)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"runner {version('runner')}")
        raise typer.Exit


@app.callback()
def root(
    store: Runs = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train generative models from one TOML manifest.

    Exit codes: 0 finished, 1 failed, 2 invalid input, 75 stopped and resumable.
    """
    if store:
        os.environ.update({"RUNNER_RUNS": store, STORE_WAS_GIVEN: "1"})


def main() -> None:
    """Run the command line, and print expected errors as a message without a traceback."""
    ignore_closed_output()
    # A command spends most of its time on imports, whose objects live until exit. Garbage collection would find nothing
    # to free among them, so make it rare, and skip it at exit.
    default_threshold = gc.get_threshold()
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="runner")
    except (RunnerError, OSError) as error:
        print(f"Error: {redact(str(error))}", file=sys.stderr)
        sys.exit(exit_code_of(error))
    finally:
        gc.set_threshold(*default_threshold)
