"""Checks the links, commands, manifests and keys in the docs. test_install.py runs a new user's commands for real."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer
from helpers import ROOT, STAGE2, cli

from runner.cli.app import app
from runner.manifest import reference
from runner.manifest.resolve import resolve_sweep
from runner.plugin.config import registry

README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
KNOWN_KEYS = set(re.findall(r"^\| `([\w.]+)`", (ROOT / "docs/reference.md").read_text(), re.MULTILINE))
COMMANDS = typer.main.get_command(app).commands
SNIPPET_BASES = {
    "scripts": ROOT / "examples/scripts/torch/torch.toml",
    "transformers": ROOT / "manifests/full/qwen3_8b_qlora.toml",
    "next_scale": ROOT / "manifests/next_scale_t2i.toml",
    **dict.fromkeys(("diffusers", "adapter_files", "offloading", "optimizers"), ROOT / "manifests/full/flux_lora.toml"),
}


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    return re.findall(r"\]\((?!http)([^)]+)\)", prose(page))


def commands(page):
    """Return the arguments of each `runner` command in the page's shell blocks, as one string per command."""
    lines = "\n".join(code_blocks(page, "sh")).replace("\\\n", " ")
    found = re.findall(r"(?:^|&& )(?:\.venv/bin/)?runner (.*)", lines, re.MULTILINE)
    return [shlex.join(shlex.split(line, comments=True)) for line in found]


def snippets(page):
    """Return the page's partial manifests. Those of the README and the tutorial are complete, and tested as such."""
    blocks = [] if page in (README, TUTORIAL) else code_blocks(page, "toml")
    return [block for block in blocks if not block.startswith(("extends", "[project", "# language_model/"))]


def keys(page):
    """Return the dotted manifest keys that the page's text mentions."""
    tables = "|".join({key.partition(".")[0] for key in KNOWN_KEYS if "." in key} - {"model", "networks"})
    # In these tables the first column holds the original script's options, which are not ours.
    text, _, mapping = page.read_text().partition("## From the original script")
    text += re.sub(r"^\| .*? \|", "", mapping, flags=re.MULTILINE)
    found = re.findall(rf"`((?:{tables})\.[a-z_]+)[`= .]", text)
    return [key for key in found if not key.endswith((".type", ".py", ".json", ".toml", ".tsv"))]


def for_each(name, find):
    """Parametrize a test over everything that `find` returns for any page. Finding nothing is a collection error."""
    cases = [
        pytest.param(page, item, id=f"{page.name}: {' '.join(item.split())[:60]}")
        for page in PAGES
        for item in dict.fromkeys(find(page))
    ]
    assert cases, f"{find.__name__}() finds nothing in the docs, so its test would check nothing"
    return pytest.mark.parametrize(("page", name), cases)


def parse(command):
    """Return the command's options by name. Raises if the command line is invalid."""
    name, *arguments = shlex.split(command)
    return COMMANDS[name].make_context(name, arguments).params


def resolve_manifest_of(options):
    launcher = [f"launch.on={options['on']}"] if options.get("on") else []
    return resolve_sweep(options["manifest"], [*options["sets"], *launcher], options.get("set_all", ()))


def write_manifests(page):
    """Save each of the page's TOML blocks under the file name in its first line, and return the names."""
    names = []
    for block in code_blocks(page, "toml"):
        name = re.match(r"# (\S+\.toml)\n", block)
        assert name, f"A manifest in {page.name} must start with a comment that names its file:\n{block}"
        Path(name[1]).write_text(block)
        names.append(name[1])
    return names


def test_the_reference_is_up_to_date(monkeypatch):
    def built_in(kind, installed=registry.registered):
        return {name: entry for name, entry in installed(kind).items() if entry.value.startswith("runner.")}

    monkeypatch.setattr(registry, "registered", built_in)
    head = runpy.run_path(str(ROOT / "scripts/make_reference.py"))["HEAD"]
    assert (ROOT / "docs/reference.md").read_text() == f"{head}\n{reference.markdown()}\n"


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.name}" for page in PAGES if page != README} <= set(links(README))


@for_each("link", links)
def test_link_target_exists(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    assert target.exists()
    if anchor:
        headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@for_each("command", commands)
def test_command_parses_and_its_shipped_manifest_resolves(page, command, monkeypatch):
    monkeypatch.chdir(ROOT)
    options = parse(command)
    if str(options.get("manifest")).startswith(("manifests/", "examples/scripts/")):
        assert resolve_manifest_of(options)


@for_each("snippet", snippets)
def test_snippet_resolves_on_top_of_a_recipe_manifest(page, snippet, tmp_path):
    base = SNIPPET_BASES.get(page.stem, STAGE2)
    (tmp_path / "train.py").touch()
    (tmp_path / "snippet.toml").write_text(f'extends = "{base}"\n{snippet}')
    assert resolve_sweep(tmp_path / "snippet.toml")


@for_each("key", keys)
def test_key_exists(page, key):
    assert any(f"{known}.".startswith(f"{key}.") for known in KNOWN_KEYS)


def test_the_readme_manifest_is_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (name,) = write_manifests(README)
    result = cli("check", name)
    assert result.code == 0, result.err


def test_the_tutorial_manifests_resolve_with_the_options_of_each_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "speech").mkdir()
    (tmp_path / "speech/metadata.csv").write_text(code_blocks(TUTORIAL, "csv")[0])
    (new,) = [command for command in commands(TUTORIAL) if command.startswith("new ")]
    result = cli(*shlex.split(new))
    assert result.code == 0, result.err
    assert write_manifests(TUTORIAL)

    used = [options for options in map(parse, commands(TUTORIAL)) if options.get("manifest")]
    assert {Path(options["manifest"]) for options in used} == set(Path().rglob("*.toml"))
    launchers = {spec.manifest.launch.on for options in used for spec in resolve_manifest_of(options)}
    assert launchers == {"local", "kubernetes", "slurm"}
