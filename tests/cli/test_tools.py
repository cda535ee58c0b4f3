"""`new`, `schema`, `doctor`, completion and the Python API."""

import json
import os
import subprocess
import sys

import jsonschema
import pytest
import tomli
from helpers import ROOT, RUNNER, cli, column, few_clips, options, output_of, reaches
from simulated import require_simulator

from benchmarks.simulated_gpu.__main__ import environment
from runner import api
from runner.launch.commands import module_command
from runner.launch.doctor import Finding
from runner.manifest.resolve import resolve

RECIPES = {
    "tts": "tts_stage2.toml",
    "tts-stage1": "tts_stage1.toml",
    "hunyuan": "hunyuan_i2v_lora.toml",
    "pyramid": "pyramid_flow.toml",
    "multiview": "multiview_video.toml",
    "next-scale": "next_scale_t2i.toml",
    "next-scale-tokenizer": "next_scale_tokenizer.toml",
}


@pytest.mark.parametrize("full", [[], ["--full"]])
@pytest.mark.parametrize("recipe", RECIPES)
def test_new_copies_the_shipped_manifests_and_sets_the_data_in_every_stage(tmp_path, recipe, full):
    (data := tmp_path / 'my "clips" #1 é').mkdir()
    assert cli("new", recipe, tmp_path / "mine", "--data", data, *full).code == 0
    ours = resolve(ROOT / "manifests" / ("full" if full else "") / RECIPES[recipe], set_all=[f"data.uri={data}"])
    for own, usual in zip(resolve(tmp_path / "mine" / RECIPES[recipe]).stages(), ours.stages(), strict=True):
        assert own.manifest.model_copy(update={"init": None}) == usual.manifest.model_copy(update={"init": None})


@pytest.mark.parametrize(
    "file", [*ROOT.glob("manifests/full/*"), *ROOT.glob("manifests/pretrained/*")], ids=lambda f: f.stem
)
def test_new_offers_every_full_and_pretrained_manifest(tmp_path, file):
    assert cli("new", file.stem, tmp_path, *["--full"] * (file.parent.name == "full")).code == 0
    assert (tmp_path / file.name).read_text() == file.read_text()
    assert resolve(tmp_path / file.name).manifest.name == resolve(file).manifest.name


def test_a_lora_on_random_weights_gets_a_warning():
    def warns(manifest, *settings):
        return "random weights" in output_of("check", ROOT / "manifests" / manifest, *options("--set", settings))

    assert warns("hunyuan_i2v_base.toml", "lora.rank=4") and warns("tts_stage1.toml", "lora.rank=4")
    assert not any(map(warns, ("hunyuan_i2v_base.toml", "hunyuan_i2v_lora.toml", "full/hunyuan_i2v_lora.toml")))


def test_new_gives_full_size_speech_a_codec_where_the_data_has_no_latents(tmp_path):
    def written(name, data):
        assert cli("new", "tts", tmp_path / name, "--full", "--data", data).code == 0
        assert cli("launch", tmp_path / name / "tts_stage2.toml", "--dry-run", "--runs", tmp_path / "runs").code == 0
        return resolve(tmp_path / name / "tts_stage2.toml").manifest

    manifest = written("audio", data := few_clips(tmp_path / "clips", 2))
    assert manifest.model.codec.pretrained == "kyutai/mimi" and manifest.model.speaker.encoder.type == "mel_statistics"
    assert manifest.sample and manifest.model.width == 1280
    (tmp_path / "gone.csv").write_text("file_name,text\ngone.wav,one\n")
    cli("new", "tts", tmp_path / "gone", "--full", "--data", tmp_path / "gone.csv")
    assert "gone.wav" in cli("launch", tmp_path / "gone/tts_stage2.toml", "--dry-run", "--runs", tmp_path / "runs").err
    (data / "a.npy").touch()
    header, *rows = (data / "metadata.csv").read_text().splitlines()
    (data / "metadata.csv").write_text("\n".join([f"{header},latents", *(f"{row},a.npy" for row in rows)]))
    assert written("latents", data).model.codec.type == "precomputed"


def test_new_overwrites_nothing_and_names_mistakes(tmp_path):
    (tmp_path / "tts_stage2.toml").write_text("mine")
    assert "exists already" in cli("new", "tts", tmp_path).err and os.listdir(tmp_path) == ["tts_stage2.toml"]
    assert 'Did you mean "pyramid"' in cli("new", "pyramids", tmp_path).err
    assert "Remove --full" in cli("new", "tts-mimi", tmp_path, "--full").err
    assert "Add --full" in cli("new", "hunyuan-24gb", tmp_path).err
    assert cli("new", "pyramid", tmp_path, "--data", tmp_path / "nowhere").code == 2
    assert cli("new", "pyramid", tmp_path / "tts_stage2.toml").code == 2
    assert cli("new", "tts", tmp_path / "mine", "--data", few_clips(tmp_path / "clips", 2)).code == 0
    assert sorted(os.listdir(tmp_path / "mine")) == ["tts_stage1.toml", "tts_stage2.toml"]


def test_the_schema_takes_our_manifests_and_finds_mistakes():
    jsonschema.Draft7Validator.check_schema(schema := json.loads(cli("schema").out))
    validator = jsonschema.Draft7Validator(schema)
    for file in (*(ROOT / "manifests").rglob("*.toml"), *(ROOT / "examples/scripts").rglob("*.toml")):
        validator.validate(tomli.loads(file.read_text()))
    wrong = ("trian.steps = 1", "train.steps = 0", 'model.type = "no"', 'model = {type = "toy", wdith = 1}')
    wrong += ('optimizer.groups.a.lr = "x"', 'model = {type = "tts", codec = {type = "mel", hop = 0.5}}')
    wrong += ('script.paht = "a.py"',)
    assert not [text for text in wrong if validator.is_valid(tomli.loads(text))]


def test_doctor_gives_each_remedy_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    result = cli("doctor", "--runs", tmp_path / "runs")
    assert [line.split()[0] for line in result.out.splitlines()] == ["ok"] * 2 + ["absent"] * 4
    assert result.code == 0 and "install g++" in result.out and not os.listdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setattr("runner.launch.doctor._devices", lambda: "")
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    result = cli("doctor", "--runs", tmp_path / "file/runs")
    assert result.code == 1 and "BROKEN  store" in result.out and "pip install kubernetes" in result.out


@pytest.mark.long
@pytest.mark.exhaustive
def test_the_training_checks_pass_on_two_gpus(tmp_path):
    require_simulator()
    command, variables = module_command("runner.diagnostics", "--tiny"), environment() | {"SIMULATED_GPUS": "2"}
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "WRONG" not in done.stdout, done.stdout + done.stderr
    for part in ("FP8 is real", "all-to-all over nccl on 2 ranks", "a resumed run equals", "ZeRO-2 is within"):
        assert part in done.stdout


@pytest.mark.parametrize("code", [0, 1])
def test_doctor_train_exits_with_the_code_of_its_checks(tmp_path, monkeypatch, code):
    monkeypatch.setattr("runner.launch.doctor.examine", lambda store: [Finding("devices", True, "", "")])
    monkeypatch.setattr("runner.launch.doctor.module_command", lambda module: ["sh", "-c", f"exit {code}"])
    assert (cli("doctor", "--train").code, cli("doctor").code) == (code, 0)


def test_a_check_that_crashes_is_reported_as_failed_and_the_others_still_run(monkeypatch):
    from runner.diagnostics import checks

    monkeypatch.setitem(checks.CHECKS, "formats", lambda *arguments, tiny: 1 / 0)
    monkeypatch.setitem(checks.CHECKS, "resume", lambda *arguments, tiny: [checks.Result("ok", "")])
    crashed, other = checks.run_checks(["formats", "resume"], None, tiny=True)
    assert (crashed.verdict, other.verdict) == ("WRONG", "ok") and "ZeroDivisionError" in crashed.text


def test_the_shell_completes_commands():
    variables = {"_RUNNER_COMPLETE": "complete_bash", "COMP_WORDS": "runner re", "COMP_CWORD": "1"}
    assert subprocess.check_output(RUNNER, env=os.environ | variables, text=True).split() == ["resume", "report"]


@pytest.mark.long
def test_the_api_launches_stops_and_resumes(toy, tmp_path):
    run = api.launch(api.resolve(toy, ["objective.pause=0.05", "train.steps=1000"]), runs=tmp_path / "runs")
    reaches(stored := run._run, 2)
    assert run.stop() == "stopped" and run.status()["checkpoints"][-1] == run.status()["step"]
    step = run.status()["step"]
    shorter = [f"train.steps={step + 2}"]
    with pytest.raises(api.UserError, match="allow-change"):
        api.resume(run.uri, shorter)
    assert api.resume(run.id, shorter, runs=tmp_path / "runs", allow_change=True).wait() == "finished"
    assert column(api.find(run.uri), "step") == list(range(1, step + 3)) and api.resume(run.uri).wait() == "finished"
    assert len(stored.attempts()) == 2
