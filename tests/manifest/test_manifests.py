"""Loading, merging and validating manifests, and the messages for invalid ones."""

import json
import subprocess
import sys

import pytest
from helpers import ROOT, STAGE1, STAGE2, TOY, cli

from runner.errors import UserError
from runner.manifest.changes import defining_settings
from runner.manifest.layers import ManifestError
from runner.manifest.resolve import resolve
from runner.manifest.runspec import RunSpec
from runner.plugin import LegacyDefault


def write(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


def problems(path, *sets, set_all=()):
    with pytest.raises(ManifestError) as raised:
        resolve(path, sets, set_all)
    return {problem.key: problem for problem in raised.value.problems}


def test_later_parents_win_then_the_file_then_set_all_then_set(toy, tmp_path):
    write(tmp_path, "a.toml", 'name = "a"\nseed = 1\n[optimizer]\nbetas = [0.1, 0.2]\neps = 0.1\nweight_decay = 0.1')
    write(tmp_path, "b.toml", "seed = 2\n[optimizer]\nbetas = [0.3, 0.4]\neps = 0.2")
    child = write(tmp_path, "child.toml", 'extends = ["toy.toml", "a.toml", "b.toml"]\n[optimizer]\neps = 0.3')
    manifest = resolve(child, ["train.steps=7"], ["train.steps=5", "log.every=3"]).manifest
    optimizer = manifest.optimizer
    assert (optimizer.lr, optimizer.weight_decay, optimizer.betas, optimizer.eps) == (0.01, 0.1, [0.3, 0.4], 0.3)
    assert (manifest.name, manifest.seed, manifest.train.steps, manifest.log.every) == ("child", 2, 7, 3)


def test_a_changed_type_keeps_only_the_keys_of_its_kind(toy, tmp_path):
    write(tmp_path, "a.toml", 'extends = "toy.toml"\n[optimizer]\nbetas = [0.1, 0.2]\nclip_norm = 2.0')
    for order in (1, -1):
        optimizer = resolve(
            tmp_path / "a.toml", ["optimizer.type=sgd", "optimizer.momentum=0.5"][::order]
        ).manifest.optimizer
        assert (optimizer.type, optimizer.lr, optimizer.clip_norm, optimizer.momentum) == ("sgd", 0.01, 2.0, 0.5)
    assert resolve(tmp_path / "a.toml", ["optimizer.type=adamw"]).manifest.optimizer.betas == [0.1, 0.2]


def test_unset(toy, tmp_path):
    child = write(tmp_path, "a.toml", 'extends = "toy.toml"\nunset = ["ema", "train.steps"]\n[train]\nepochs = 2')
    manifest = resolve(child).manifest
    assert (manifest.ema, manifest.train.steps, manifest.train.epochs) == (None, None, 2)
    assert resolve(toy, ["unset=ema"]).manifest.ema is None
    assert 'Did you mean "steps"' in problems(toy, 'unset=["train.step"]')["unset"].message


def test_a_path_is_relative_to_the_file_or_option_that_sets_it(toy, tmp_path, monkeypatch):
    child = write(tmp_path, "deep/er/child.toml", 'extends = "../../toy.toml"')
    monkeypatch.chdir(tmp_path / "deep")
    assert resolve(child).manifest.data.uri == str(tmp_path / "numbers")
    assert resolve(child, ["data.uri=mine"]).manifest.data.uri == str(tmp_path / "deep/mine")
    assert resolve(child, ["data.uri=s3://bucket/a"]).manifest.data.uri == "s3://bucket/a"


def test_a_manifest_saved_on_windows_reads_the_same(toy, tmp_path):
    text = "extends = '..\\toy.toml'\nname = \"é\"\n[data]\nuri = '..\\numbers\\'\n"
    clean = write(tmp_path, "sub/clean.toml", text.replace("\\", "/"))
    windows = tmp_path / "sub/windows.toml"
    windows.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert resolve(windows) == resolve(clean)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TOY.encode("utf-16"), "Save it as UTF-8"),
        (b"[train\n", "line 1"),
        (b'[data]\nuri = "C:\\Users\\me"', "'single quotes'"),
        (TOY.replace('"numbers"', '"data\\train"').encode(), "'single quotes'"),
        (b'extends = "bad.toml"', "extend each other"),
        (b'extends = "nowhere.toml"', "nowhere.toml does not exist"),
        (b"extends = 3", "expected a path"),
        (b"a = " + b"[" * 5000 + b"]" * 5000, "nested"),
        (b"#" * (2 << 20), "larger than 1 MiB"),
        (TOY.encode() + b'[init]\nfrom = "bad.toml"', "stages form a cycle"),
        (TOY.encode() + b'[init]\nfrom = "gone.toml"', "gone.toml does not exist"),
        (b"", "Add the table [model]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, contents, message):
    (tmp_path / "bad.toml").write_bytes(contents)
    result = cli("check", tmp_path / "bad.toml")
    assert result.code == 2 and message in result.err and "bad.toml" in result.err


def test_all_errors_are_reported_together_each_with_its_file(tmp_path):
    write(tmp_path, "base.toml", f'extends = "{STAGE1}"\n[optimizer]\nlr = "1e-3"\n[model]\nheads = 5')
    path = write(
        tmp_path,
        "mine.toml",
        """extends = "base.toml"
        lr = 0.1
        [train]
        stpes = 5
        micro_batch = 5
        compile = "yes"
        [schedule]
        type = "cosin"
        [precision]
        compute = "bf61"
        [ema]
        decay = 1.5
        [networks.critic.optimizer]
        lr = 0.1
        """,
    )
    found = problems(path, "log.every=0", "oops")
    expected = {
        "optimizer.lr": ("base.toml", 'found "1e-3"; expected a number. Leave out the quotes.'),
        "model.heads": ("base.toml", "found 5"),
        "lr": ("mine.toml", 'Did you mean "optimizer.lr"?'),
        "train.stpes": ("mine.toml", 'Did you mean "steps"?'),
        "train.micro_batch": ("mine.toml", "does not divide train.global_batch = 16. These would: 1, 2, 4, 8."),
        "train.compile": ("mine.toml", 'found "yes"; expected true or false.'),
        "schedule.type": ("mine.toml", 'Did you mean "cosine"?'),
        "precision.compute": ("mine.toml", 'Did you mean "bf16"?'),
        "ema.decay": ("mine.toml", "found 1.5; expected less than 1"),
        "networks.critic": ("mine.toml", "trains no such network"),
        "log.every": ("--set", "found 0; expected at least 1."),
        "oops": ("--set", "expected KEY=VALUE"),
    }
    assert found.keys() == expected.keys()
    for key, (source, message) in expected.items():
        assert found[key].source.endswith(source) and message in found[key].message


def test_a_bad_manifest_starts_nothing(store):
    result = cli("launch", STAGE2, "--set", "train.step=5")
    assert (result.code, result.out) == (2, "") and not store.folder.exists()


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        ("model.heads=2", "model.heads"),
        ("model.type=TTS", "model.type"),
        ("model.codec.sample_rate=16000", "model.codec.sample_rate"),
        ("unset=ema", "objective.adversarial.features"),
        ("unset=networks.critic", "networks.critic.optimizer"),
        ("unset=objective.adversarial", "networks.critic"),
        ("data.held_out=0", "data.held_out"),
        ("train.epochs=3", "train.epochs"),
        ("train.steps=true", "train.steps"),
        ("train.steps.more=1", "train.steps"),
        ("train=5", "train"),
        ("optimizer.lr=nan", "optimizer.lr"),
        ("optimizer.betas=[0.9]", "optimizer.betas"),
        ("optimizer.betas=[0.9, 2]", "optimizer.betas"),
        ("parallel.nodes=2", "parallel.nodes"),
        ("launch.on=moon", "launch.on"),
        ("sample.speaker_guidance=1", "sample.speaker_guidance"),
        ("sample.audio=a.wav", "sample.audio_text"),
        ("data.columns.txt=words", "data.columns.txt"),
        ("objective.adversarial.critic.kernel=5", "objective.adversarial.critic.kernel"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(setting, key):
    assert list(problems(STAGE2, setting)) == [key]


@pytest.mark.parametrize("setting", ["objective.drop_speaker=0.1", "objective.speaker_weight=1", "sample.speaker=alto"])
def test_speaker_settings_are_refused_in_stage_1(setting):
    assert list(problems(STAGE1, setting)) == [setting.partition("=")[0]]


@pytest.mark.parametrize("setting", ["launch.env.HF_TOKEN=hunter2", "data.uri=sftp://me:hunter2@host/a"])
def test_secrets_are_refused_and_not_echoed(toy, setting):
    result = cli("check", toy, "--set", setting)
    assert result.code == 2 and "hunter2" not in result.err + result.out


@pytest.mark.parametrize("name", ["007", "12", "1e3", "true", "2026-01-01", "a=b", "take #2", "[x", "$(ls)"])
def test_text_given_to_set_stays_text(toy, name):
    manifest = resolve(toy, [f"name={name}", f"launch.env.A={name}"]).manifest
    assert manifest.name == manifest.launch.env["A"] == name


def test_numbers_as_people_type_them(toy):
    manifest = resolve(toy, ["optimizer.lr=.5", "train.steps = 1_000", "train.compile=True", "ema.decay=0"]).manifest
    assert (manifest.optimizer.lr, manifest.train.steps, manifest.train.compile, manifest.ema.decay) == (
        0.5,
        1000,
        True,
        0,
    )


def test_set_applies_only_to_the_last_stage_except_for_launch():
    spec = resolve(STAGE2, ["train.steps=5", "launch.max_restarts=4"], ["seed=9"])
    first, second = (stage.manifest for stage in spec.stages())
    assert (first.train.steps, second.train.steps) == (resolve(STAGE1).manifest.train.steps, 5)
    assert (first.seed, second.seed, first.launch.max_restarts, second.launch.max_restarts) == (9, 9, 4, 4)


@pytest.mark.parametrize("path", sorted((ROOT / "manifests").rglob("*.toml")), ids=lambda path: path.name)
def test_our_manifests_resolve_and_survive_storing(path):
    spec = resolve(path)
    assert RunSpec.load(json.loads(json.dumps(spec.dump()))) == spec
    assert json.loads(cli("check", path, "--json").out) == spec.manifest.dump()


def test_a_stored_spec_never_gains_a_new_default(toy, monkeypatch):
    spec = resolve(toy)
    stored = spec.dump()
    del stored["manifest"]["ema"]["warmup"]
    with pytest.raises(UserError, match=r"ema\.warmup"):
        RunSpec.load(stored)
    monkeypatch.setattr(type(spec.manifest.ema).model_fields["warmup"], "metadata", [LegacyDefault(False)])
    assert spec.manifest.ema.warmup and not RunSpec.load(stored).manifest.ema.warmup
    assert RunSpec.load(stored).dump() == stored
    assert "ema.warmup" in defining_settings(spec.manifest).keys() - defining_settings(RunSpec.load(stored).manifest)


@pytest.mark.parametrize("command", [["check", STAGE2], ["launch", STAGE2, "--dry-run"], ["ls"]])
def test_the_command_line_does_not_import_torch(command, store):
    python = [sys.executable, "-X", "importtime", "-m", "runner"]
    imports = subprocess.run([*python, *command], capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "pydantic" in modules and not modules & {"torch", "numpy", "transformers"}
    assert not store.folder.exists()
