"""The `runner` command. Nothing that it imports may import torch."""

import atexit
import gc
import io
import os
import sys
from typing import Annotated

import typer

from runner.cli import check, listing, new, prepare, runs, tools, training, weights
from runner.cli.options import Runs
from runner.errors import Exit, RunnerError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (
    *(new.new, training.launch, training.resume, check.check, prepare.prepare, training.image, training.job),
    *(listing.ls, runs.status, runs.logs, runs.stop, runs.wait, runs.rm, runs.metrics),
    *(weights.sample, weights.export, tools.report, tools.schema, tools.doctor),
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"runner {version('runner')}")
        raise typer.Exit


@app.callback()
def root(
    store: Runs = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train generative models from one TOML manifest.

    Exit codes: 0 finished, 1 failed, 2 bad input, 75 stopped and resumable.
    """
    if store:
        os.environ["RUNNER_RUNS"] = store


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    # A command is mostly imports, whose objects all live on: collecting among them, also at the exit, is lost time.
    usual = gc.get_threshold()
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    try:
        app(prog_name="runner")
    except RunnerError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        wrong_place = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
        sys.exit(Exit.BAD_INPUT if isinstance(error, wrong_place) else Exit.FAILED)
    finally:
        gc.set_threshold(*usual)
