"""The docs' links, commands and settings are true. test_install.py runs a new user's commands for real."""

import re
import runpy
import shlex

import pytest
import typer
from helpers import ROOT, STAGE2

from runner.cli.app import app
from runner.manifest import reference
from runner.manifest.layers import ManifestError
from runner.manifest.resolve import resolve_sweep
from runner.plugin.config import registry

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
on_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_reference_is_up_to_date(monkeypatch):
    def ours(kind, installed=registry.registered):
        return {name: entry for name, entry in installed(kind).items() if entry.value.startswith("runner.")}

    monkeypatch.setattr(registry, "registered", ours)
    head = runpy.run_path(str(ROOT / "scripts/make_reference.py"))["HEAD"]
    assert (ROOT / "docs/reference.md").read_text() == f"{head}\n{reference.markdown()}\n"


@on_each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@on_each_page
def test_commands_parse_and_their_manifests_resolve(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"(?:^|&& )(?:\.venv/bin/)?runner (.*)", lines, re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
        if str(given.get("manifest")).startswith("manifests/"):
            launcher = [f"launch.on={given['on']}"] if given.get("on") else []
            resolve_sweep(given["manifest"], [*given["sets"], *launcher], given["set_all"])


@on_each_page
def test_snippets_of_manifests_resolve_over_a_recipe_s(page, tmp_path):
    base = ROOT / "manifests/next_scale_t2i.toml" if page.stem == "next_scale" else STAGE2
    for snippet in blocks(page, "toml"):
        if not snippet.startswith(("extends", "[project")):
            (tmp_path / "snippet.toml").write_text(f'extends = "{base}"\n{snippet}')
            try:
                resolve_sweep(tmp_path / "snippet.toml")
            except ManifestError as error:
                pytest.fail(f"{snippet}\n{error}")


@on_each_page
def test_keys_named_in_the_text_exist(page):
    known = set(re.findall(r"^\| `([\w.]+)`", (ROOT / "docs/reference.md").read_text(), re.MULTILINE))
    tables = "|".join({key.partition(".")[0] for key in known if "." in key} - {"model", "networks"})
    ours, _, mapping = page.read_text().partition("## From the original script")
    ours += re.sub(r"^\| .*? \|", "", mapping, flags=re.MULTILINE)
    for key in re.findall(rf"`((?:{tables})\.[a-z_]+)[`= .]", ours):
        assert key.endswith((".type", ".py", ".json", ".toml", ".tsv")) or any(
            f"{own}.".startswith(f"{key}.") for own in known
        ), key
