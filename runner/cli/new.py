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
    "tts-stage1": "tts_stage1.toml",
    "hunyuan": "hunyuan_i2v_lora.toml",
    "pyramid": "pyramid_flow.toml",
    "multiview": "multiview_video.toml",
    "next-scale": "next_scale_t2i.toml",
    "next-scale-tokenizer": "next_scale_tokenizer.toml",
}
ONLY_FULL = {
    "hunyuan-24gb": "hunyuan_i2v_lora_24gb.toml",
    "pyramid-image": "pyramid_flow_image.toml",
    "pyramid-sd3": "pyramid_flow_sd3.toml",
    "next-scale-512": "next_scale_t2i_512.toml",
    "next-scale-1024": "next_scale_t2i_1024.toml",
    "next-scale-start": "next_scale_t2i_start.toml",
}
ONLY_SMALL = {"tts-mimi": "pretrained/tts_mimi.toml"}
_HELP = f"{', '.join(RECIPES | ONLY_SMALL)}. With --full also {', '.join(ONLY_FULL)}."
_DATA = re.compile(r"^uri = .*$", re.MULTILINE)


def new(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help=_HELP)],
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    data: Annotated[str | None, typer.Option("--data", metavar="URI", help="Default: the demo data.")] = None,
    full: Annotated[bool, typer.Option("--full", help="The published sizes and weights, for GPUs.")] = False,
) -> None:
    """Write a recipe's manifests, to run as they are and then to edit."""
    source, _, last = _manifest_of(recipe, full=full).rpartition("/")
    files = _with_parents(last, source)
    if taken := [name for name in files if (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} exists already. Nothing was written.")
    if data is not None:
        place = Location.of(data)
        if not place.uri.isprintable() or (place.is_local and not place.exists()):
            raise UserError(f"--data: {data!r} does not exist.")
        line = f"uri = {json.dumps(data if data.startswith('demo://') else place.uri, ensure_ascii=False)}"
        files = {name: _DATA.sub(lambda _: line, text) for name, text in files.items()}
        if full and last.startswith("tts_"):
            from runner.cli.speech_manifests import for_data

            files = for_data(files, place.uri)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
        print(f"Wrote {folder / name}")
    path = shlex.quote(shown(str(folder / last)))
    print(f"Check it with:  runner check {path}{' --data' * bool(data)}\nTrain it with:  runner launch {path}")


def _manifest_of(recipe: str, *, full: bool) -> str:
    """Its path in the project. A manifest's own name does as the recipe's too."""
    known = RECIPES | ONLY_FULL | ONLY_SMALL
    name = next((name for name, file in known.items() if recipe in (name, Path(file).stem, Path(file).name)), None)
    if name is None:
        raise UserError(f'"{recipe}" is no recipe. {suggest(recipe, known)}')
    if name in ONLY_FULL and not full:
        raise UserError(f'"{recipe}" comes only at its published size. Add --full.')
    if name in ONLY_SMALL and full:
        raise UserError(f'"{recipe}" has no full size. For that, use: runner new tts DIR --full --data URI')
    return f"manifests/{'full/' * full}{known[name]}"


def _with_parents(name: str, folder: str) -> dict[str, str]:
    """The earliest first."""
    text, files = shipped(f"{folder}/{name}"), dict[str, str]()
    table = tomli.loads(text)
    for parent in filter(None, (table.get("extends"), table.get("init", {}).get("from"))):
        files |= _with_parents(parent, folder)
    return {**files, name: text}
