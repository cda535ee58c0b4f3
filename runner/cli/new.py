"""`runner new`: copies a recipe's manifests, which it finds through the entry-point group `runner.template`."""

import contextlib
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated

import tomli
import typer
from pydantic import TypeAdapter, ValidationError

from runner.errors import UserError, suggest
from runner.manifest.layers import display_path
from runner.plugin import Column, DataSource, Template, Uri
from runner.plugin.config import registry
from runner.plugin.config.spec import ManifestString
from runner.shipped import shipped
from runner.storage import Location

_HELP = f"One of {', '.join(sorted(registry.registered('template')))}. Some exist only with --full."
_URI = re.compile(r"^uri = .*$", re.MULTILINE)
# Group 1 is the [data] table up to its own `uri` line. Other tables, such as those of a mix, have such lines too.
_DATA_URI = re.compile(r"^(\[data\].*\n(?:(?!\[).*\n)*?)uri = .*$", re.MULTILINE)


def new(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help=_HELP)],
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    data: Annotated[str | None, typer.Option("--data", metavar="URI", help="Default: the demo data.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Use the published sizes and weights, for GPUs.")] = False,
) -> None:
    """Write a recipe's manifests into a folder, ready to run and to edit."""
    template = _find(recipe)
    if (manifest := template.full if full else template.small) is None:
        if full:
            raise UserError(f'"{recipe}" has no full size. Remove --full, or choose another recipe.')
        raise UserError(f'"{recipe}" comes only at its published size. Add --full.')
    files = _with_parents(template, PurePosixPath(manifest))
    if taken := [name for name in files if (folder / name).exists()]:
        raise UserError(f"{folder / taken[0]} exists already. Nothing was written.")
    if data is not None:
        files = _with_data(files, data)
        if full and template.adapt_full:
            files = template.adapt_full(files, _roles_of_first_row(Location.of(data).uri, template.probe))
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
        print(f"Wrote {folder / name}")
    path = shlex.quote(display_path(str(folder / PurePosixPath(manifest).name)))
    print(f"Check it with:  runner check {path}{' --data' * bool(data)}\nTrain it with:  runner launch {path}")


def _find(recipe: str) -> Template:
    """Find a template by its name, or else by the file name of one of its manifests."""
    known = registry.registered("template")
    if recipe in known:
        return registry.lookup("template", recipe)
    for name in known:
        # A plugin that cannot be imported is an error only for those who choose it.
        with contextlib.suppress(UserError):
            template: Template = registry.lookup("template", name)
            files = [PurePosixPath(file) for file in (template.small, template.full) if file]
            if any(recipe in (file.stem, file.name) for file in files):
                return template
    if recipe == "script":
        raise UserError(
            'A script needs no template. Its whole manifest is these two lines:\n[script]\npath = "train.py"'
        )
    raise UserError(f'"{recipe}" is not a recipe. {suggest(recipe, known)}')


def _with_parents(template: Template, path: PurePosixPath) -> dict[str, str]:
    """Return the texts of a manifest and of the manifests that it refers to, by file name, the earliest first."""
    text = (template.folder / path).read_text("utf-8") if template.folder else shipped(f"manifests/{path}")
    table, files = tomli.loads(text), dict[str, str]()
    if template.folder:
        text = _with_absolute_uris(text, template.folder / path.parent)
    for parent in (table.get("extends", ""), table.get("init", {}).get("from", "")):
        if parent.endswith(".toml"):
            files |= _with_parents(template, path.with_name(parent))
    return {**files, path.name: text}


def _with_data(files: dict[str, str], data: str) -> dict[str, str]:
    """Set `data.uri` in every manifest that states it."""
    place = Location.of(data)
    if not place.uri.isprintable() or (place.is_local and not place.exists()):
        raise UserError(f"--data: {data!r} does not exist.")
    if not any(map(_DATA_URI.search, files.values())):
        raise UserError("--data: this recipe has no uri under [data] to set. Leave --data out, and edit the manifest.")
    line = _uri_line(data if data.startswith("demo://") else place.uri)
    return {name: _DATA_URI.sub(lambda found: found[1] + line, text) for name, text in files.items()}


def _with_absolute_uris(text: str, folder: Path) -> str:
    """Resolve each relative `uri` against `folder`, so that a copy of the manifest in another folder finds its data."""

    def absolute(line: re.Match[str]) -> str:
        stated = tomli.loads(line[0])["uri"]
        try:
            uri = TypeAdapter(Uri).validate_python(ManifestString(stated, str(folder.absolute())))
        except ValidationError:
            return line[0]  # Such as an empty placeholder, which `runner check` reports in the copy.
        return line[0] if uri == stated else _uri_line(uri)

    return _URI.sub(absolute, text)


def _uri_line(uri: str) -> str:
    return f"uri = {json.dumps(uri, ensure_ascii=False)}"


def _roles_of_first_row(uri: str, columns: Mapping[str, Column]) -> set[str]:
    """Return the roles that the data's first row has, or none if it cannot be read."""
    from runner.data.sources.reading import readings

    try:
        source = readings(DataSource.of(uri=uri), dict(columns))[0]
        records = (r for part in source.parts[:1] for r in part.read(part.file, source.roles.wanted) if not r.ignored)
        return next(map(source.roles.present_in, records), set())
    except (UserError, OSError):
        return set()
