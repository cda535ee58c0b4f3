"""The held-out loss has no conditioning dropout, except in runs that started with it."""

from dataclasses import replace

import pytest
import torch
from helpers import ROOT
from torch.utils._pytree import tree_leaves, tree_map_only

from runner.agent.join import _for_resume
from runner.manifest.changes import defining_settings, differences
from runner.manifest.resolve import resolve
from runner.manifest.runspec import RunSpec
from runner.plugin import Draws, MicroBatch

RATES = {"hunyuan_i2v_base": ("text", "image"), "pyramid_flow": ("text",), "tts_stage1": ("both",)}


def stored_by_an_earlier_release(spec):
    stored = spec.dump()
    del stored["manifest"]["objective"]["drop_in_eval"]
    stored["manifest"]["data"]["reader_version"] = 2
    return RunSpec.load(stored)


@pytest.mark.parametrize("name", RATES)
def test_only_training_and_stored_runs_drop_conditions(name):
    never, always = (
        resolve(
            ROOT / f"manifests/{name}.toml",
            ["objective.drop_text=0", *(f"objective.drop_{key}={rate}" for key in RATES[name])],
        )
        for rate in (0, 1)
    )
    sample = never.manifest.model.largest_sample(never.manifest.data)
    batch = [tree_map_only(torch.Tensor, lambda x: torch.rand_like(x) if x.is_floating_point() else x, sample)] * 4

    def drops(spec, micro_batch):
        prepared = [
            each.manifest.objective.build(each.manifest).prepare(batch, micro_batch, Draws(0, micro_batch))
            for each in (never, spec)
        ]
        pairs = zip(*map(tree_leaves, prepared), strict=True)
        return not all(torch.equal(a, b) for a, b in pairs if isinstance(a, torch.Tensor))

    training = MicroBatch(0, 1, 0, range(4))
    held_out = replace(training, training=False)
    assert drops(always, training) and not drops(always, held_out)
    assert drops(stored_by_an_earlier_release(always), held_out)


def test_a_stored_run_is_still_the_same_stage_and_runner_job_resumes_it_unchanged(store):
    spec = resolve(file := ROOT / "manifests/tts_stage1.toml", [])
    (run := store.run("old")).start_after(None, old := stored_by_an_earlier_release(spec))
    assert defining_settings(old.manifest) == defining_settings(spec.manifest)
    assert not differences(old.manifest, _for_resume(run, spec).manifest)
    stated = _for_resume(run, resolve(file, ["objective.drop_in_eval=false"]))
    assert [change.key for change in differences(old.manifest, stated.manifest)] == ["objective.drop_in_eval"]
