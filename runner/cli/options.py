"""Arguments and options that several commands share."""

from typing import Annotated

import typer

Runs = Annotated[
    str | None, typer.Option("--runs", metavar="URI", help="The run store. Default: $RUNNER_RUNS, else ./runs.")
]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, a unique prefix of one, or its URI.")]
ManifestPath = Annotated[str, typer.Argument(metavar="MANIFEST", help="A TOML manifest.")]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the last stage.")
]
SetAll = Annotated[list[str] | None, typer.Option("--set-all", metavar="KEY=VALUE", help="Change it in every stage.")]
On = Annotated[str | None, typer.Option("--on", metavar="LAUNCHER", help="Where to run. Short for --set launch.on=.")]
Detach = Annotated[bool, typer.Option("--detach", help="Print the run's id and return while it goes on.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Step = Annotated[int | None, typer.Option("--step", help="The checkpoint to use. Default: the newest.")]
