"""The main job as users start it, and the manifests at their published sizes, on the simulated GPU."""

import csv
import shutil
import subprocess

import pytest
import soundfile
from helpers import RUNNER, cli, hub_required, options
from rotation import commit_number, marked, rotate
from simulated import require_simulator

from benchmarks import full_size
from benchmarks.simulated_gpu.__main__ import environment
from runner.hub.revisions import fetch

pytestmark = pytest.mark.long

SMALL = ("width=64", "blocks=1", "heads=2", "mlp_width=64", "time_features=32", "modulation_rank=8")
SMALL += ("text.width=32", "text.layers=1", "text.heads=2", "text.mlp_width=32")
IN_CI = ("pyramid_flow", "next_scale_t2i_start")
SMALL_CARDS = {"flux_lora": 12, "qwen_image_lora": 16, "wan_t2v_lora": 24, "qwen3_8b_qlora": 24}
"""The GiB that each of these must fit in. CI runs one of them."""
SMALL_CARD_IN_CI = rotate(list(SMALL_CARDS), 1, commit_number())
OTHER_FAMILIES = ("flux2_klein", "krea2", "qwen_image_edit", "sd35", "sdxl", "wan22_t2v", "wan_i2v", "z_image")


@pytest.fixture(autouse=True)
def simulator():
    require_simulator()


@pytest.fixture
def speech(real_data, tmp_path):
    """What `runner new` writes for four recorded sentences that have no speaker column."""
    with hub_required():
        fetch("kyutai/mimi", None, "config.json")
    with (real_data / "sentences/metadata.csv").open() as table:
        rows = sorted(csv.DictReader(table), key=lambda row: len(row["text"]))[:4]
    (tmp_path / "data/clips").mkdir(parents=True)
    with (tmp_path / "data/metadata.csv").open("w") as table:
        csv.writer(table).writerows([("file_name", "text"), *((row["file_name"], row["text"]) for row in rows)])
    for row in rows:
        shutil.copy(real_data / "sentences" / row["file_name"], tmp_path / "data/clips")
    assert cli("new", "tts", tmp_path / "mine", "--full", "--data", tmp_path / "data").code == 0
    return tmp_path / "mine"


@pytest.mark.simulated_gpu
def test_launch_takes_both_speech_stages_from_audio_to_wav_files(store, speech):
    everywhere = [*(f"model.{size}" for size in SMALL), "train.steps=2", "train.global_batch=4", "train.micro_batch=2"]
    everywhere += ["train.deterministic=true", "data.workers=1", "precision.fp8=false"]
    last = ["model.speaker.film_width=16", "objective.adversarial.critic={width=16, layers=1, heads=2, kernel=3}"]
    last += ["sample.count=1", "sample.steps=2"]
    arguments = [*options("--set-all", [*everywhere, "sample.count=1", "sample.steps=2"]), *options("--set", last)]
    command = [*RUNNER, "launch", speech / "tts_stage2.toml", "--run-id", "r", *arguments]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=900)
    output = done.stdout + done.stderr
    assert done.returncode == 0 and output.count("device simulated h100") == 2, output
    assert "names no speakers" in output
    wave, sample_rate = soundfile.read((store.run("r").samples / "step-00000002/0.wav").uri)
    assert sample_rate == 24000 and 0.5 < len(wave) / sample_rate < 5 and wave.std() > 1e-4


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("stage", ["tts_stage1", "tts_stage2"])
def test_speech_from_audio_steps_within_72_gib_at_the_published_size(speech, stage):
    row = full_size.measure(speech / f"{stage}.toml")
    print(row)
    assert not row.misses() and row.reserved <= 72 << 30


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("name", IN_CI)
def test_a_full_size_manifest_fits_as_estimated_and_has_no_host_sync(name):
    row = full_size.measure(full_size.FOLDER / f"{name}.toml")
    print(row)
    assert not row.misses() and row.attention
    if name == "pyramid_flow":
        # Its 1.97 B parameters: gathered once in bf16 for both micro-batches, and reduced once in float32.
        assert (row.gathered, row.reduced) == pytest.approx((2 * 1.97e9, 4 * 1.97e9), rel=0.03)


@pytest.mark.parametrize(
    "name",
    marked([*SMALL_CARDS, *(f"{name}_lora" for name in OTHER_FAMILIES)], SMALL_CARD_IN_CI, pytest.mark.simulated_gpu),
)
def test_a_lora_on_a_published_model_fits_one_small_gpu(name):
    row = full_size.measure(full_size.FOLDER / f"{name}.toml")
    print(row)
    assert not row.misses() and row.attention
    assert row.strategy == "ddp on 1" and row.gpu <= SMALL_CARDS.get(name, 24) << 30
