"""Each optimized code path gives the same result as the plain one. The GPU benchmark runs at its tiny size."""

import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import TOKENIZER, train

from runner.data.shared_memory import SharedBatch
from runner.diagnostics.synthetic import one_step, synthetic_loop
from runner.distributed.world import World
from runner.hub.serialization import serialized
from runner.manifest.resolve import resolve
from runner.plugin import MAIN, Draws, LossTerm, MicroBatch
from runner.plugin.draws import derive
from runner.recipes.next_scale.tokenizer.quantizer import upsample_by_matmul
from runner.train.flops import known_peak_tflops


def mixed_tensors(size):
    base = torch.randn(4, size)
    return {
        "plain": base,
        "é view": base[1:, ::2].T,
        "truths": base[0, :3] > 0,
        "half": base[:, :1].bfloat16().expand(4, 3),
        "count": torch.tensor(7),
        "nothing": torch.zeros(0, 2),
    }


def test_our_safetensors_files_are_the_librarys():
    tensors = {key: tensor.contiguous().clone() for key, tensor in mixed_tensors(6).items()}
    assert serialized(tensors) == safetensors.torch.save(tensors)


@pytest.mark.parametrize("size", [6, 1 << 18])
def test_a_shared_batch_keeps_values_strides_and_alignment(size):
    sent = mixed_tensors(size)
    got, term = pickle.loads(pickle.dumps(SharedBatch.of([sent, LossTerm(sent["count"], 2.0)]))).opened()
    torch.testing.assert_close(got, sent, atol=0, rtol=0, check_stride=True)
    assert all(got[key].data_ptr() % 64 == sent[key].data_ptr() % 64 for key in sent) and term == LossTerm(7, 2.0)


def test_uniform_draws_are_the_hashes_of_their_positions():
    expected = [(derive((5, 3), position, "it's") >> 104) / 2**24 for position in range(8, 12)]
    assert Draws(5, MicroBatch(3, 9, 2, range(8, 12))).uniform("it's").tolist() == expected


def test_the_deterministic_upsampling_is_bicubic():
    codes = torch.randn(2, 3, 5, 5)
    torch.testing.assert_close(upsample_by_matmul(codes, 13), F.interpolate(codes, (13, 13), mode="bicubic"))


def test_the_last_record_is_found_from_the_end(store, toy):
    run = train(store, toy, "log.every=3")
    assert [run.last_logged(step).get("step") for step in (0, 2, 8, 10)] == [None, None, 6, 10]


@pytest.mark.long
@pytest.mark.full
def test_the_gpu_benchmark_runs_at_its_tiny_size(capsys):
    from benchmarks.gpu.__main__ import PARTS, main

    # The part that is left out, with its five launches, runs on the simulated GPU under -m exhaustive.
    code, output = main("--tiny", *(part for part in PARTS if part != "resume")), capsys.readouterr().out
    assert code == 0 and output.count("\nok ") == 16, output
    assert "MFU" in output and "times as fast as bf16" in output and "Hunyuan LoRA" in output


def test_the_diagnostics_take_a_step_without_data():
    manifest = resolve(TOKENIZER, ["schedule.warmup_steps=0"]).manifest
    loop = synthetic_loop(manifest, World(torch.device("cpu")))
    before = {name: value.detach().clone() for name, value in loop.networks.modules[MAIN].named_parameters()}
    assert one_step(loop).totals.to_metrics()["loss"] > 0
    assert any(not torch.equal(value, before[name]) for name, value in loop.networks.modules[MAIN].named_parameters())


def test_the_peak_for_mfu_is_not_that_of_a_similarly_named_gpu():
    names = ("NVIDIA A100-SXM4-80GB", "NVIDIA H100 PCIe", "NVIDIA GH200 480GB", "NVIDIA RTX A1000")
    assert [*map(known_peak_tflops, names)] == [312, 756, 989, None]
