"""`new`."""

import json
import re
import shlex
from pathlib import Path
from typing import Annotated

import tomli
import typer

from runner.errors import UserError, suggest
from runner.manifest.layers import shown
from runner.shipped import shipped
from runner.storage import Location

RECIPES = {
    "tts": "tts_stage2.toml",
    "hunyuan": "hunyuan_i2v_lora.toml",
    "pyramid": "pyramid_flow.toml",
    "multiview": "multiview_video.toml",
    "next-scale": "next_scale_t2i.toml",
}
_DATA = re.compile(r"^uri = .*$", re.MULTILINE)


def new(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help=", ".join(RECIPES))],
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    data: Annotated[str | None, typer.Option("--data", metavar="URI", help="Default: the demo data.")] = None,
    full: Annotated[bool, typer.Option("--full", help="The published sizes and weights, for GPUs.")] = False,
) -> None:
    """Write a recipe's manifests, to run as they are and then to edit."""
    # A manifest's own name does too.
    last = RECIPES.get(recipe) or next((name for name in RECIPES.values() if name == f"{recipe}.toml"), None)
    if last is None:
        raise UserError(f'"{recipe}" is no recipe. {suggest(recipe, RECIPES)}')
    files = _with_parents(last, "manifests/full" if full else "manifests")
    if taken := [name for name in files if (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} exists already. Nothing was written.")
    if data is not None:
        place = Location.of(data)
        if not place.uri.isprintable() or (place.is_local and not place.exists()):
            raise UserError(f"--data: {data!r} does not exist.")
        line = f"uri = {json.dumps(data if data.startswith('demo://') else place.uri, ensure_ascii=False)}"
        files = {name: _DATA.sub(lambda _: line, text) for name, text in files.items()}
        if full and last == RECIPES["tts"]:
            from runner.cli.speech_manifests import for_data

            files = for_data(files, place.uri)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
        print(f"Wrote {folder / name}")
    path = shlex.quote(shown(str(folder / last)))
    print(f"Check it with:  runner check {path}{' --data' * bool(data)}\nTrain it with:  runner launch {path}")


def _with_parents(name: str, folder: str) -> dict[str, str]:
    """The earliest first."""
    text, files = shipped(f"{folder}/{name}"), dict[str, str]()
    table = tomli.loads(text)
    for parent in filter(None, (table.get("extends"), table.get("init", {}).get("from"))):
        files |= _with_parents(parent, folder)
    return {**files, name: text}
