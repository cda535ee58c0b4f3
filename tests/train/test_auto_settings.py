"""The "auto" settings that a worker resolves for its device, and the behavior of runs stored before they existed."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
from helpers import HUNYUAN_BASE, PYRAMID, ROOT, SHORT, STAGE1, cli, column, few_clips, log_of, results, resume, train

from runner.distributed.world import World
from runner.errors import Exit
from runner.manifest.layers import ManifestError
from runner.manifest.resolve import resolve
from runner.manifest.validate import micro_batch_sizes
from runner.models.precision import PrecisionPolicy
from runner.parallel.fsdp import HAS_DTYPE_OVERRIDES
from runner.train import auto, tasks
from runner.train.memory.estimate import Estimator
from runner.train.memory.fitting import fit_to_memory

AUTO = "train.micro_batch=auto"
SMALL = ("model.blocks=1", "model.text.max_tokens=32", "model.max_frames=200", "unset=sample", "unset=eval")
FSDP = ("parallel.type=fsdp", "parallel.processes_per_node=2")


@pytest.mark.parametrize(
    ("manifest", "settings", "sizes"),
    [
        (STAGE1, ["train.global_batch=12"], [1, 2, 3, 4, 6, 12]),
        (STAGE1, ["train.global_batch=12", "parallel.processes_per_node=2"], [1, 2, 3, 6]),
        (STAGE1, ["train.global_batch=16", "parallel.processes_per_node=3"], [1, 2]),
        (ROOT / "manifests/full/pyramid_flow.toml", ["train.global_batch=128"], [4, 8]),
    ],
)
def test_auto_chooses_among_sizes_that_the_rules_allow_and_that_keep_the_ranks_busy(manifest, settings, sizes):
    assert micro_batch_sizes(resolve(manifest, [AUTO, *settings]).manifest) == sizes


def test_auto_is_refused_where_no_size_would_do(toy):
    with pytest.raises(ManifestError, match="need a multiple of 4"):
        resolve(PYRAMID, [AUTO, "train.global_batch=6", "data.repeat=1"])
    with pytest.raises(ManifestError, match="no largest sample"):
        resolve(toy, [AUTO])
    with pytest.raises(ManifestError, match=r"train\.global_batch"):
        resolve(STAGE1, [AUTO, "train.global_batch=many"])


def test_auto_is_printed_recorded_and_kept_on_resume(store, tmp_path):
    settings = (*SHORT, *SMALL, f"data.uri={few_clips(tmp_path / 'data')}", "train.global_batch=8")
    peaks = [Estimator().estimate(resolve(STAGE1, [*settings, f"train.micro_batch={n}"]).manifest).peak for n in (2, 4)]
    memory = f"resources.gpu_memory={round(sum(peaks) / 2 / 0.9 / 2**20)}Mi"
    assert "largest micro-batches that fit" in cli("check", STAGE1, "--set", AUTO).out
    assert "train.micro_batch would be 2." in tasks.check_model(resolve(STAGE1, [*settings, AUTO, memory]).dump())[0]

    run = train(store, STAGE1, *settings, AUTO, memory, stop_after=2)
    assert run.status()["choices"]["micro_batch"] == 2 and "micro_batch 2" in log_of(run)
    resume(run, "resources.gpu_memory=1Gi")
    assert results(run) == results(explicit := train(store, STAGE1, *settings, "train.micro_batch=2"))
    assert resume(explicit, AUTO, "train.steps=4").status()["choices"]["micro_batch"] == 8

    hopeless = train(store, STAGE1, *settings, AUTO, "resources.gpu_memory=1Mi", expect=Exit.BAD_INPUT)
    assert "even 1 needs" in log_of(hopeless)


def test_fsdp_defers_its_reduction_only_where_that_saves_traffic_and_fits():
    def defers(memory, *settings):
        return fit_to_memory(resolve(STAGE1, [*SMALL, *FSDP, *settings]).manifest, memory).parallel.defers

    assert defers(1 << 30, "train.micro_batch=2") and not defers(1 << 20, "train.micro_batch=2")
    assert not defers(1 << 30, "train.micro_batch=8")
    assert not defers(1 << 30, "train.micro_batch=2", "parallel.offload=true")


def test_reducing_once_per_step_changes_no_result(store, toy):
    runs = [train(store, toy, *FSDP, f"parallel.reduce_every={every}") for every in ("step", "micro_batch")]
    assert "reduce_every step" in log_of(runs[0])
    for key in ("loss", "grad_norm"):
        assert column(runs[0], key) == pytest.approx(column(runs[1], key), abs=1e-5)


def attention(manifest, *settings, capability=(9, 0), environment=()):
    explicit, device = resolve(manifest, settings).manifest, torch.device("cuda", 0)
    with mock.patch("torch.cuda.get_device_capability", lambda _: capability), mock.patch.dict(os.environ, environment):
        return auto.decide(explicit, PrecisionPolicy.choose(explicit.precision, device), World(device)).train.attention


def test_the_attention_backend_is_the_recipes_where_the_gpu_suits_it():
    assert (attention(STAGE1), attention(HUNYUAN_BASE)) == ("flash", "cudnn")
    assert attention(HUNYUAN_BASE, capability=(8, 0)) == attention(HUNYUAN_BASE, "train.deterministic=true") == "flash"
    assert attention(STAGE1, environment={"TORCH_CUDNN_SDPA_DEPRIORITIZED": "0"}) == "cudnn"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["train.attention=cudnn", "train.deterministic=true"], "train.deterministic"),
        (["train.attention=cudnn", "precision.compute=fp32"], "needs precision.compute"),
        ([*FSDP, "parallel.gather_dtype=bf16", "precision.compute=fp16"], "must be that too"),
    ],
)
def test_settings_that_could_not_take_effect_are_refused(settings, message):
    with pytest.raises(ManifestError, match=message):
        resolve(STAGE1, settings)


def test_a_plugins_model_is_gathered_in_float32_unless_it_says_otherwise(toy):
    for file, dtype in ((toy, "fp32"), (STAGE1, "bf16" if HAS_DTYPE_OVERRIDES else "fp32")):
        manifest = resolve(file, FSDP).manifest
        assert manifest.parallel.for_compute_dtype(manifest, "bf16").parallel.gather_dtype == dtype


def test_a_stored_run_keeps_its_old_behavior(store):
    shutil.copytree(ROOT / "tests/stored/format-1", (run := store.run("old")).folder.uri)
    manifest = run.latest().spec.manifest
    assert (manifest.parallel.gather_dtype, manifest.parallel.reduce_every) == ("fp32", "micro_batch")
    assert (manifest.train.attention, manifest.precision.uses_tf32) == ("flash", manifest.precision.compute != "fp32")


IMPORT_ON_AVX512 = """
import sys, torch
from runner.train.kernels import set_process_defaults
if sys.argv[1] == "ours":
    set_process_defaults()

class Pretend:
    def find_spec(self, name, path=None, target=None):
        if name == "bitsandbytes.backends.cpu.ops":
            sys.modules["bitsandbytes.functional"].has_avx512bf16 = lambda: True

sys.meta_path.insert(0, Pretend())
import bitsandbytes, kernels
"""


@pytest.mark.full
def test_importing_bitsandbytes_downloads_no_kernel(tmp_path):
    (tmp_path / "kernels.py").write_text("def get_kernel(*arguments, **keywords): print('asked the hub')")

    def output(who):
        return subprocess.check_output([sys.executable, "-c", IMPORT_ON_AVX512, who], cwd=tmp_path, text=True)

    assert "asked the hub" in output("theirs") and "asked the hub" not in output("ours")
