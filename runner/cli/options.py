"""Arguments and options that several commands share."""

from typing import Annotated

import typer

Runs = Annotated[
    str | None,
    typer.Option(
        "--runs",
        metavar="URI",
        help="The run store: a folder or bucket that holds runs. Default: $RUNNER_RUNS or ./runs.",
    ),
]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run id, a unique id prefix, or a run URI.")]
ManifestPath = Annotated[str, typer.Argument(metavar="MANIFEST", help="Path to a TOML manifest.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting in the last stage. Can be repeated."),
]
SetAll = Annotated[
    list[str] | None,
    typer.Option("--set-all", metavar="KEY=VALUE", help="Override a setting in every stage. Can be repeated."),
]
On = Annotated[
    str | None,
    typer.Option(
        "--on", metavar="LAUNCHER", help="Where to run: local, compose, kubernetes, slurm or a plugin. Sets launch.on."
    ),
]
Detach = Annotated[
    bool, typer.Option("--detach", help="Print the run id and return, leaving the run in the background.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the output as JSON.")]
Step = Annotated[int | None, typer.Option("--step", help="Use the checkpoint of this step. Default: the latest.")]
