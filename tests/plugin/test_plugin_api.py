"""`runner.plugin`: what it exports, what importing it costs, and how it reports misspelt hooks."""

import inspect
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.metadata import EntryPoint

import grimp
import pytest
import tomli
import torch
from helpers import cli

from runner import plugin
from runner.errors import UserError
from runner.hub.weights import mismatches
from runner.plugin import hooks
from runner.plugin.config import registry

BASE_CLASSES = [name for name in plugin.__all__ if name.endswith("Spec")]
BASE_CLASSES += ["DataModule", "Dataset", "Encoder", "Manifest", "Objective", "PinnedRevisions", "Sampler", "Template"]


def test_the_base_classes_and_the_built_in_configs_import_no_torch():
    code = f"""
import sys
from importlib.metadata import distribution
from runner.plugin import {", ".join(BASE_CLASSES)}
# A family is no config: only the workers load it.
entries = [entry for entry in distribution("runner").entry_points if entry.group != "runner.family"]
assert [entry.load() for entry in entries if entry.group.startswith("runner.")]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_module_of_a_launcher_can_be_imported_first():
    code = """
import runner.launch.config
from runner.plugin.config.launch import Launch
assert "kubernetes" in Launch.model_fields
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_exported_class_and_function_has_a_docstring():
    values = {name: getattr(plugin, name) for name in plugin.__all__}
    ours = {name: value for name, value in values.items() if inspect.isclass(value) or inspect.isfunction(value)}
    # Dataclasses and named tuples generate one that starts with their name.
    assert len(ours) > 60 and not [name for name, value in ours.items() if (value.__doc__ or name).startswith(name)]


def test_an_unknown_name_is_an_import_error():
    with pytest.raises(ImportError):
        from runner.plugin import ModelSpek  # noqa: F401


@pytest.mark.parametrize(
    ("base", "typo", "hook"),
    [
        ("Objective", "call", "calls"),
        ("Sampler", "unlaod", "unload"),
        ("Dataset", "previews", "preview"),
        ("ModelSpec", "pretrained_weight", "pretrained_weights"),
        ("DataModule", "compute_stat", "compute_stats"),
    ],
)
def test_a_misspelt_hook_is_an_error_that_names_it(base, typo, hook):
    with pytest.raises(UserError, match=f"`{typo}`.*Did you mean `{hook}`"):
        type("Mine", (getattr(plugin, base),), {typo: lambda self: None, "__module__": "mine"})


def test_other_methods_are_allowed(monkeypatch):
    reports = []
    monkeypatch.setattr(hooks, "report_misspelling", reports.append)
    for names in (["load", "_unlaod"], ["unload", "unloads"], ["unloads"]):
        type("Mine", (plugin.Sampler,), dict.fromkeys(names, lambda self: None))
    assert len(reports) == 1


def test_the_only_import_cycles_go_through_a_config():
    """Type-only imports count. lint-imports checks between the packages, and this also checks within them."""
    graph = grimp.build_graph("runner", cache_dir=None)
    modules = {module for module in graph.modules if "config" not in module.split(".")}
    imports = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 200


def test_a_misspelt_class_attribute_is_a_user_error(tmp_path, monkeypatch):
    code = "from runner.plugin import ModelSpec\n\nclass Mine(ModelSpec):\n    default_samplr = 'greedy'\n"
    (tmp_path / "misspelt_plugin.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    entry = EntryPoint("mine", "misspelt_plugin:Mine", "runner.model")
    monkeypatch.setattr(registry, "registered", lambda kind: {"mine": entry})
    with pytest.raises(UserError, match=r"`default_samplr = 'greedy'`\. If it should override .* spelling"):
        registry.lookup("model", "mine")


def test_a_long_mismatch_shows_names_from_both_the_model_and_the_weights():
    own, given = ({f"{n}.{name}": torch.empty(1) for n in range(50)} for name in ("q_proj", "query"))
    report = mismatches(own, given)
    assert "0.q_proj is missing" in report and "0.query is not in the model" in report and report.count("\n") < 25


def test_a_copied_template_keeps_each_of_its_data_sources(tmp_path, monkeypatch):
    text = '[data]\nuri = "a.csv"\n[data.mix.b]\nuri = "b.csv"  # local\n[data.mix.c]\nuri = "s3://bucket/c"\n'
    (tmp_path / "mixed.toml").write_text(text)
    monkeypatch.setattr(registry, "lookup", lambda kind, name: plugin.Template(small="mixed.toml", folder=tmp_path))
    assert cli("new", "tts", tmp_path / "copy").code == 0
    mix = {"b": {"uri": str(tmp_path / "b.csv")}, "c": {"uri": "s3://bucket/c"}}
    copy = tomli.loads((tmp_path / "copy/mixed.toml").read_text())
    assert copy["data"] == {"uri": str(tmp_path / "a.csv"), "mix": mix}

    assert cli("new", "tts", tmp_path / "other", "--data", "s3://bucket/mine").code == 0
    copy = tomli.loads((tmp_path / "other/mixed.toml").read_text())
    assert copy["data"] == {"uri": "s3://bucket/mine", "mix": mix}


def test_a_copied_template_reads_a_path_as_a_launch_does_and_keeps_a_placeholder(tmp_path, monkeypatch):
    (tmp_path / "own.toml").write_text("[data]\nuri = ''  # yours\n[data.mix.b]\nuri = 'data\\b.csv'\n")
    monkeypatch.setattr(registry, "lookup", lambda kind, name: plugin.Template(small="own.toml", folder=tmp_path))
    assert cli("new", "tts", tmp_path / "copy").code == 0
    expected = f"[data]\nuri = ''  # yours\n[data.mix.b]\nuri = \"{tmp_path}/data/b.csv\"\n"
    assert (tmp_path / "copy/own.toml").read_text() == expected
