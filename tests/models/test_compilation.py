"""Compiled blocks have no graph breaks, and keep their graphs when lengths change. Dynamo traces, nothing more."""

import pytest
import torch
from helpers import ROOT
from torch._dynamo.utils import counters
from transformers_runs import write_case

from benchmarks.host_time_step import count_compilations
from runner.diagnostics.synthetic import synthetic_loop
from runner.diffusion.attention import Prompt, Prompts
from runner.distributed.world import World
from runner.manifest.resolve import resolve


@pytest.fixture
def tracing_only():
    torch._dynamo.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend="eager"):
        yield
    torch._dynamo.reset()


@pytest.mark.full
def test_checkpointed_language_model_blocks_share_one_graph_for_all_packed_batches(tmp_path, tracing_only):
    settings = ["train.compile=true", "train.activation_checkpointing=true"]
    manifest = resolve(write_case("llama", tmp_path), settings).manifest
    found = count_compilations(synthetic_loop(manifest, World(torch.device("cpu"))))
    assert (found.graphs, found.breaks, found.recompiles) == (1, {}, 0)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "settings", "dynamic"),
    [("multiview_video", [], False), ("pyramid_flow", ["data.buckets.sizes=[[128, 128]]"], True)],
)
def test_blocks_have_symbolic_shapes_only_where_shapes_vary_and_never_recompile(name, settings, dynamic, tracing_only):
    symbolic = []

    def backend(graph, inputs):
        symbolic.append(any(isinstance(value, torch.SymInt) for value in inputs))
        return graph

    manifest = resolve(ROOT / f"manifests/{name}.toml", ["train.compile=true", *settings]).manifest
    with torch.compiler.set_stance(force_backend=backend):
        found = count_compilations(synthetic_loop(manifest, World(torch.device("cpu"))))
    assert set(symbolic) == {dynamic} and (found.breaks, found.recompiles) == ({}, 0)


@pytest.mark.parametrize(("lengths", "padded"), [((5, 5), 16), ((16, 16), 16), ((3, 17), 32)])
def test_prompts_for_compiled_blocks_always_have_an_aligned_mask(lengths, padded):
    prompts = Prompts.of([Prompt(torch.ones(length, 2), torch.ones(2)) for length in lengths], compiled=True)
    assert prompts.mask.shape == (2, padded) and prompts.lengths() == list(lengths)
    assert torch.equal(prompts.context[..., 0], prompts.mask.float())
