"""Plugins for release 47e6508 work unchanged. The expected values are those that the release itself gives."""

import importlib
import inspect
import json
import re

import pytest
import tomli
import torch
from helpers import ROOT
from installed import runner_with
from safetensors.torch import save_file

from runner.plugin import hooks

RELEASE = ROOT / "tests/stored/47e6508"
OLD_KEYWORDS = {
    "pins": "revisions",
    "samples": "data",
    "survey": "stats",
    "outlines": "meta_tensors",
    "shape": "table_type",
}


@pytest.fixture(autouse=True)
def strict_hooks_afterwards(monkeypatch):
    """Importing an old module turns the error for a misspelt hook into a warning, for the whole process."""
    monkeypatch.setattr(hooks, "report_misspelling", hooks.report_misspelling)


def losses(runner, run):
    return [json.loads(line)["loss"] for line in runner("metrics", run).splitlines()]


def test_every_public_name_is_there_with_its_members_and_parameters():
    lines = (RELEASE / "names.txt").read_text().splitlines()
    assert len(lines) == 535
    for line in lines:
        module, name, member, parameters = re.fullmatch(r"(\S+) (\w+)(?:\.(\w+))?(?:\((.*)\))?", line).groups()
        value = getattr(importlib.import_module(f"runner.{module}"), name)
        is_field = member and not parameters and any(member in inspect.get_annotations(base) for base in value.__mro__)
        if member and not is_field:
            value = getattr(value, member)
        if parameters:
            today = [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]
            for old, new in zip(parameters.split(", "), today[: parameters.count(",") + 1], strict=True):
                assert new in (old, OLD_KEYWORDS.get(old)), line


def test_every_forwarded_name_resolves():
    for module in tomli.loads((ROOT / "runner/_compat/moved.toml").read_text()):
        old = importlib.import_module(module)
        assert old.__all__ and all(hasattr(old, name) for name in old.__all__), module
    with pytest.raises(ImportError):
        importlib.import_module("runner.manifest.never_there")


def test_old_keywords_and_attributes():
    from runner.data.interfaces import Loaded, Measures, RowEncoder
    from runner.manifest.schema import Manifest, Train
    from runner.manifest.spec import shape_under
    from runner.train.draws import Draws, Slot
    from runner.train.weights.sources import InMemory, read_whole

    assert shape_under(shape=Manifest, table={}, key="train") is Train
    slot = Slot(0, 1, 0, range(2))
    assert torch.equal(Draws(seed=1, slot=slot).uniform("a"), Draws(1, slot).uniform("a"))
    assert Loaded(1, measures=Measures(2))._replace(measures=Measures(3)).measures.width == 3

    class Doubled(InMemory):
        def __init__(self):
            super().__init__({"a": torch.ones(2), "b": torch.ones(1)})
            self.outlines = {"a": self.outlines["a"]}

    source = Doubled()
    assert list(read_whole(source, outlines=source.meta_tensors)) == ["a"]

    class Rows(RowEncoder):
        def __init__(self):
            self.survey_identity = "mine"

        def dataset(self, samples, survey):
            return []

    class Fixed(Rows):
        survey_identity = "fixed"

        def __init__(self):
            pass

    assert (Rows().stats_identity, Fixed().stats_identity) == ("mine", "fixed")


def test_the_example_plugin_gives_the_same_losses(tmp_path):
    runner = runner_with(RELEASE / "spiral", tmp_path)
    runner("launch", RELEASE / "spiral/spiral.toml", "--run-id", "r", "--set", "train.steps=4", "--set", "log.every=1")
    assert losses(runner, "r") == pytest.approx([5.885291, 6.204575, 4.193129, 4.798110], abs=1e-5)


@pytest.mark.full
def test_every_changed_hook_is_called_as_before(tmp_path):
    runner = runner_with(RELEASE / "every_hook", tmp_path)
    save_file({"theirs.weight": torch.ones(1, 1)}, tmp_path / "w.safetensors")
    settings = ["--set", "init.from=w.safetensors"]
    log = runner("launch", RELEASE / "every_hook/every_hook.toml", "--run-id", "r", *settings)
    assert "The mean is 3.50." in log and "The sampler is unloaded." in log
    assert losses(runner, "r") == pytest.approx([3.319129, 4.041754, 3.337675, 1.124115], abs=1e-5)
    samples = tmp_path / "runs/r/samples"
    assert (samples / "first-batch/0.txt").read_text() == "shown"
    sample = [float(word) for word in (samples / "step-00000004/0.txt").read_text().split()]
    assert sample == pytest.approx([3.0, 5.7389], abs=2e-4)
    runner("export", "r", "--format", "old_json", "--out", "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == pytest.approx(
        {"bias": -0.9375, "weight": 1.3922}, abs=2e-4
    )
