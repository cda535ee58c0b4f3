"""Every recipe on the simulated GPU, from encoding to exporting, against the CPU."""

import json
import shutil
from functools import partial
from unittest import mock

import published
import pytest
import torch
from helpers import (
    HUNYUAN_BASE,
    MULTIVIEW,
    PYRAMID,
    ROOT,
    SHORT,
    STAGE2,
    THREE_STEPS,
    assert_equal_up_to_rounding,
    cli,
    column,
    few_clips,
    log_of,
    replays_exactly,
    tensors,
    train,
)
from safetensors.torch import load_file
from short_runs import (
    HUNYUAN_BRIEF,
    HUNYUAN_LORA,
    LAST_STAGE,
    MOTION_ONLY,
    MULTIVIEW_BRIEF,
    RECIPES,
    few_multiview_clips,
)
from simulated import on_gpu, simulated_workers

from runner.runs.store import Store
from runner.train import tasks

pytestmark = pytest.mark.simulated_gpu

BRIEF = ("train.steps=3", "checkpoint.every=2", "eval.every=3", "sample.count=1", "precision.compute=fp32")
IMAGES = ROOT / "runner/demo/pictures"
IMAGE = IMAGES / "red_disc_black_0.png"


def few_rows(source, folder, count):
    """Copy a few rows of a demo dataset, and return the settings that use the copy."""
    header, *rows = (source / "metadata.csv").read_text().splitlines()
    rows = rows[:: len(rows) // count][:count]
    folder.mkdir()
    for row in rows:
        shutil.copy(source / row.split(",")[0], folder)
    (folder / "metadata.csv").write_text("\n".join([header, *rows]))
    return f"data.uri={folder}", "data.take=1.0"


def recipe(name, folder):
    """The manifest, the last stage's settings, every stage's, and the sampler's inputs.

    Dropout is off, since a GPU's generator draws other numbers than the CPU's.
    """
    if name == "tts":
        data = (f"data.uri={few_clips(folder / 'data', 8)}", "data.held_out=0.2", "model.blocks=1")
        return STAGE2, ("objective.adversarial.critic.dropout=0",), (*SHORT, *BRIEF, *data), {"prompts": ["seven"]}
    (manifest, settings), last, inputs = RECIPES[name], LAST_STAGE.get(name, ()), {"prompts": ["a red disc"]}
    settings = (*settings, *BRIEF)
    if name in ("tokenizer", "next_scale"):
        settings += (*few_rows(IMAGES, folder / "data", 10), "data.held_out=0.2")
        settings += ("train.global_batch=2", "train.micro_batch=2")
        last += ("model.drop_path=0",) if name == "next_scale" else ()
    if name in ("hunyuan", "tokenizer"):
        inputs["image"] = str(IMAGE)
    if name == "multiview":
        for view in range(4):
            shutil.copy(IMAGE, folder / f"{view}.png")
        inputs["stills"] = str(folder)
    return manifest, last, settings, inputs


@pytest.mark.parametrize("name", ["tts", *RECIPES])
def test_a_recipe_gives_the_cpus_losses_resumes_samples_and_exports(tmp_path, name):
    manifest, last, settings, inputs = recipe(name, tmp_path)
    on_cpu = train(Store(tmp_path / "cpu"), manifest, *last, set_all=settings)
    with simulated_workers() as observed:
        run = train(Store(tmp_path / "gpu"), manifest, *last, set_all=settings)
        assert "device simulated h100" in log_of(run)
        assert cli("gc", "--runs", tmp_path / "gpu").out == "Freed 0 B.\n"
        replays_exactly(run, 2)
    assert_equal_up_to_rounding(run, on_cpu)
    assert observed.steps and "_safe_softmax" not in observed.operators
    # The tokenizer uses a plugin's optimizer, which cannot skip on the device, so each step has one host sync.
    assert observed.waits.total() == (observed.steps if name == "tokenizer" else 0)
    assert json.loads((run.samples / "step-00000003/index.json").read())

    whisper = ("--set=eval.metrics.speech.pretrained=openai/whisper-tiny", "--set=eval.samples=1") * (name == "tts")
    with mock.patch("runner.launch.scoring.run_task", lambda _, **arguments: on_gpu(partial(tasks.score, **arguments))):
        scores = json.loads(cli("eval", run.folder, "--json", *whisper).out)
    if whisper:
        assert scores["wer"] > 0 and scores["speaker_similarity"] < scores["speaker_similarity_codec"] <= 1
    logged = {key[5:]: value for key, value in run.metrics()[-1].items() if key.startswith("eval/")}
    assert {key: scores[key] for key in logged} == pytest.approx(logged, abs=1e-6)

    sampler = run.latest().spec.manifest.sample.model_copy(update=inputs).dump()
    (written,) = on_gpu(tasks.sample, run.folder.uri, 3, sampler, str(tmp_path / "out"))["files"]
    assert (tmp_path / "out" / written["file"]).stat().st_size > 100
    on_gpu(tasks.export, run.folder.uri, 3, "safetensors", "live", str(tmp_path / "weights"))
    exported, saved = load_file(tmp_path / "weights"), tensors(run)
    shared = [key for key in exported if f"model/{key}" in saved]
    # A LoRA run saves only its adapters, and exports only merged weights.
    assert exported and (shared or run.latest().spec.manifest.lora)
    assert all(torch.equal(exported[key], saved[f"model/{key}"]) for key in shared)


@pytest.mark.parametrize("name", ["next_scale", "sd3"])
def test_encoders_run_on_the_gpu_during_training_with_loader_processes(tmp_path, name):
    if name == "sd3":
        manifest, last = PYRAMID, published.pyramid(tmp_path, name)
        settings = (*THREE_STEPS, "checkpoint.every=2", "precision.compute=fp32")
        last += ["data.buckets={sizes=[[64, 64]], frames=[1]}", 'unset=["sample", "objective.temporal"]']
    else:
        manifest, last, settings, _ = recipe(name, tmp_path)
    last = (*last, "data.cache=false", "data.workers=1")
    on_cpu = train(Store(tmp_path / "cpu"), manifest, *last, set_all=settings)
    with simulated_workers():
        run = train(Store(tmp_path / "gpu"), manifest, *last, set_all=settings)
        replays_exactly(run, 2)
    assert "device simulated h100" in log_of(run) and "These encoders run during training" in log_of(run)
    assert column(run, "loss") == pytest.approx(column(on_cpu, "loss"), abs=1e-4)


def without_room_for_encoders():
    return mock.patch("runner.hub.offload._WEIGHT_MEMORY_FRACTION", 1e-7)


def test_hunyuan_with_its_published_encoders_offloaded_drops_padding_and_keeps_flash_attention(tmp_path):
    settings = (*HUNYUAN_BRIEF, *published.hunyuan(tmp_path / "in")[1], *HUNYUAN_LORA, "train.steps=3")
    settings += few_rows(ROOT / "runner/demo/video/moving", tmp_path / "data", 4)
    settings += ("precision.compute=bf16", "precision.frozen=bf16", "train.activation_checkpointing=true")
    settings += ("train.attention=flash", "objective.drop_text=0.5", "train.global_batch=4", "train.micro_batch=4")
    # bf16 is many times slower on most CPUs.
    on_cpu = train(Store(tmp_path / "cpu"), HUNYUAN_BASE, *settings, "precision.compute=fp32")
    with simulated_workers() as observed:
        run = train(Store(tmp_path / "gpu"), HUNYUAN_BASE, *settings, around=without_room_for_encoders)
    assert log_of(run).count("offloaded to host memory") >= 3
    assert column(run, "loss") == pytest.approx(column(on_cpu, "loss"), rel=0.02)
    assert observed.operators["index_select"] and observed.operators["_scaled_dot_product_flash_attention"]
    assert observed.steps and not observed.waits


def test_multiview_with_its_published_encoders_trains_in_fp16_on_cudnn_attention(tmp_path):
    settings = (*MULTIVIEW_BRIEF, *published.multiview(tmp_path)[1], MOTION_ONLY, few_multiview_clips(tmp_path)[1])
    settings += ("precision.compute=fp16", "train.activation_checkpointing=true")
    with simulated_workers() as observed:
        run = train(Store(tmp_path / "gpu"), MULTIVIEW, *settings)
    assert run.status()["choices"]["attention"] == "cudnn" and 0 < column(run, "loss")[-1] < 10
    assert observed.steps and not observed.waits
