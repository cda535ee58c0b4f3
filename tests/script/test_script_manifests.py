"""What `[script]` accepts, and which files travel with the job."""

import io
import os
import tarfile

import pytest
import yaml
from helpers import cli, options
from script_jobs import EXAMPLES, write_probe

from runner import api
from runner.launch import script_folder
from runner.launch.script_folder import pack


@pytest.fixture
def probe(tmp_path, store):
    return write_probe(tmp_path / "code")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        *((f"{table}.x=1", f'unset = ["{table}"]') for table in ("train", "optimizer", "data", "lora", "model", "log")),
        ("seed=1", "Pass what the script needs in script.args"),
        ("parallel.type=fsdp", "sets up DDP, FSDP or DeepSpeed itself"),
        ("parallel.timeout_minutes=1", "init_process_group"),
        ("resources.gpu_memory=8Gi", "no effect on a [script]"),
        ("launch.hub_cache=s3://bucket/hub", "Name a folder"),
        ("script.path=missing.py", "missing.py does not exist"),
        ("script.path=s3://bucket/a.py", "must be on this machine"),
        ("script.path=run.sh", "must be a Python file"),
        ("script.folder=/usr", "does not contain script.path"),
        ('script.exclude=["*.py"]', "among the files that are left out"),
        ('script.args=["--lr", 1]', "found 1; expected a string in quotes"),
        ('script.args=["\\u0000"]', "NUL"),
        ('script.args=["--hub_token", "s3cr3t-value"]', "launch.secrets"),
        ("script.options.wandb_api_key=s3cr3t-value", "launch.secrets"),
        ("script.output_option=m", "also among the arguments"),
        ("script.arg=[]", 'Did you mean "args"?'),
        ("script=1", "expected a table"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_an_error_with_a_remedy(probe, setting, words):
    result = cli("check", probe, "--set", setting)
    assert result.code == 2 and words in result.err and "s3cr3t" not in result.err, result.err


def test_options_follow_the_arguments_and_can_be_swept_one_by_one(probe):
    probe.write_text(
        '[script]\npath = "probe.py"\nargs = ["x"]\noutput_option = "out"\n'
        'options = { pad_token = "<|endoftext|>", fast = false, sizes = [1, 2], flag = [] }\n'
        "[sweep]\nscript.options.lr = [0.1, 1e-5]\nscript.options.seed = [1, 2]\n"
    )
    specs = api.resolve_sweep(probe, ["script.options.version=1.10"])
    fixed = ["x", "--pad_token=<|endoftext|>", "--fast=false", "--sizes", "1", "2", "--flag", "--version=1.10"]
    assert [spec.script.arguments("/o") for spec in specs] == [
        [*fixed, f"--lr={lr}", f"--seed={seed}", "--out=/o"] for lr in ("0.1", "1e-05") for seed in (1, 2)
    ]
    assert "A sweep of 4 runs, over script.options.lr, script.options.seed" in cli("check", probe).out


def test_an_option_with_a_dot_in_its_name_can_be_swept(probe):
    probe.write_text('[script]\npath = "probe.py"\n[sweep]\nscript.options."trainer.lr" = [1, 2]\n')
    assert [spec.script.arguments("/o") for spec in api.resolve_sweep(probe)] == [
        ["--trainer.lr=1"],
        ["--trainer.lr=2"],
    ]


def test_the_examples_are_valid(store):
    for manifest in (manifests := sorted(EXAMPLES.glob("*/*.toml"))):
        assert "up to the script" in cli("check", manifest).out
    assert len(manifests) == 4


def names_in(packed):
    with tarfile.open(fileobj=io.BytesIO(packed.archive)) as archive:
        return archive.getnames()


def test_what_is_left_out_of_the_folder_is_named(probe, store):
    folder = probe.parent
    left_out = (".git/HEAD", ".env", "env/pyvenv.cfg", "old/.ids/a", "pkg/prod.env", "pkg/server.pem", "data/big")
    for name in (*left_out, "pkg/__pycache__/a.pyc", "pkg/a.py", ".config/a.yaml", "pyproject.toml"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "base.toml").write_text('[launch.env]\nMY_PASS = "s3cr3t-value"\n')
    (folder / "loop").symlink_to(folder)
    (folder / "broken").symlink_to("nothing")
    (folder / "linked.py").symlink_to("helper.py")
    script = api.resolve(probe, ['script.exclude=["data/"]', 'script.include=[".config"]']).script

    packed = pack(script, store.folder)
    assert names_in(packed) == [".config/a.yaml", "helper.py", "linked.py", "pkg/a.py", "probe.py", "pyproject.toml"]
    named = {path for note in packed.notes[1:] for path in note.partition(": ")[2].split(", ")}
    assert named >= {".git", ".env", "env", "old", "pkg/prod.env", "pkg/server.pem", "data", "base.toml", "loop"}
    os.utime(folder / "helper.py", (5, 5))
    assert pack(script, store.folder).digest == packed.digest


def test_a_large_folder_is_refused_before_it_is_read(probe, store):
    (probe.parent / "data").mkdir()
    with (probe.parent / "data/sparse").open("wb") as file:
        file.truncate(script_folder.MAX_BYTES * 100)
    result = cli("launch", probe)
    assert result.code == 2 and '256 MiB that can be sent with a job. Add "data" to script.exclude' in result.err
    assert not store.runs() and cli("check", probe, "--set", 'script.exclude=["data"]').code == 0


def test_a_scheduler_sees_no_argument_and_waits_for_the_last_upload(probe):
    def rendered(on, *settings):
        result = cli("launch", probe, "--on", on, "--dry-run", *options("--set", settings))
        assert result.code == 0 and "local_rank" not in result.out and str(probe.parent) not in result.out, result.err
        return result.out

    assert "stop_grace_period: '330s'" in rendered("compose") and "TERM@330" in rendered("slurm")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUNNER_RUNS", "memory://runs")
        job = next(yaml.safe_load_all(rendered("kubernetes", "launch.registry=registry.example.com")))
        assert job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] == 450
        assert "TERM@337" in rendered("slurm", "script.upload_seconds=7")
        assert "script.upload_seconds" in cli("launch", probe, "--on", "slurm", "--set", "launch.slurm.minutes=8").err


def test_a_plugin_that_reads_a_training_table_gets_a_clear_error(probe):
    with pytest.raises(api.UserError, match="which a script job does not have"):
        _ = api.resolve(probe).manifest.data
