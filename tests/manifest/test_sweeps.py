"""Expanding, validating, launching and comparing the runs of a `[sweep]`."""

import json
from types import SimpleNamespace

import pytest
from helpers import TOY, cli, finish, spawn

from runner.cli.listing import _setting_columns
from runner.errors import UserError
from runner.manifest.resolve import resolve, resolve_sweep


def swept(toy, sweep, name="sweep.toml"):
    (toy.parent / name).write_text(f'extends = "toy.toml"\n[init]\nfrom = "toy.toml"\n[sweep]\n{sweep}')
    return toy.parent / name


def test_every_combination_is_a_run_with_the_same_earlier_stage(toy, monkeypatch):
    monkeypatch.chdir("/")
    manifest = swept(
        toy, 'optimizer.lr = [0.1, 0.2]\n"data.uri" = ["numbers", "other"]\noptimizer.betas = [[0.5, 0.6]]'
    )
    specs = resolve_sweep(manifest, ["train.steps=3"])
    found = [(s.manifest.optimizer.lr, s.manifest.data.uri, s.manifest.train.steps) for s in specs]
    assert found == [(lr, f"{toy.parent}/{name}", 3) for lr in (0.1, 0.2) for name in ("numbers", "other")]
    assert all(spec.parent == resolve(toy) and spec.manifest.optimizer.betas == [0.5, 0.6] for spec in specs)
    assert "A sweep of 4 runs, over data.uri, optimizer.lr." in cli("check", manifest).out
    assert resolve(manifest, ["unset=sweep"]).manifest.optimizer.lr == 0.01
    with pytest.raises(UserError, match="a single run is needed"):
        resolve(manifest)


@pytest.mark.parametrize(
    ("sweep", "options", "message"),
    [
        ("optimizer.lr = 0.1", [], "sweep.optimizer.lr: expected keys with lists"),
        ("optimizer.lr = []", [], "expected keys with lists"),
        ("", [], "expected keys with lists"),
        ("optimizer.rl = [1, 2]", [], "sweep.toml [sweep]: optimizer.rl: unknown key"),
        ("train.micro_batch = [3, 5]", [], "found 5, which does not divide"),
        ("seed = [1, 2]", ["--set", "seed=3"], "is also set by an option"),
        ("\n".join(f"model.k{n} = [1, 2]" for n in range(40)), [], "the maximum is 256"),
        ("seed = [1, 2]", ["--detach"], "--detach cannot be used"),
        ("seed = [1, 2]", ["--set-all", "sweep.model.width=[4, 8]"], "only the last stage can be swept"),
    ],
)
def test_an_invalid_sweep_starts_nothing(store, toy, sweep, options, message):
    result = cli("launch", swept(toy, sweep), *options)
    assert result.code == 2 and message in result.err and not store.runs()


@pytest.mark.long
def test_a_sweep_shares_its_earlier_stage_skips_existing_runs_and_can_be_compared(store, toy):
    toy.write_text(TOY.replace("steps = 10", "steps = 4"))
    finish(spawn("launch", swept(toy, "optimizer.lr = [0.0, 0.05]"), "--run-id", "s"))
    assert (
        len(store.runs()) == 3 and len({run.status()["parent"]["run"] for run in map(store.run, ("s-1", "s-2"))}) == 1
    )
    again = cli("launch", toy.parent / "sweep.toml", "--run-id", "s")
    assert again.code == 0 and again.err.count("exists already, and is finished") == 2

    head, *rows = (line.split() for line in cli("ls", "s-", "--metric", "loss").out.splitlines())
    assert head == ["ID", "STATE", "STEP", "loss", "optimizer.lr"]
    assert [(row[0], row[4]) for row in rows] == [("s-2", "0.05"), ("s-1", "0.0")]
    highest, _ = json.loads(cli("ls", "s-", "--metric", "loss", "--highest", "--json").out)
    assert (highest["id"], highest["value"]) == ("s-1", store.run("s-1").metrics()[-1]["loss"])
    assert 'Did you mean "grad_norm"' in cli("ls", "--metric", "gradnorm").err


def test_ls_shows_settings_with_several_values_before_those_that_a_script_lacks(toy, tmp_path):
    (tmp_path / "script.toml").write_text('[script]\npath = "train.py"')
    (tmp_path / "train.py").touch()
    specs = [resolve(tmp_path / "script.toml"), *(resolve(toy, [f"optimizer.lr={lr}"]) for lr in (0.1, 0.2))]
    columns = _setting_columns([SimpleNamespace(attempt=SimpleNamespace(spec=spec)) for spec in specs])
    assert next(iter(columns.items())) == ("optimizer.lr", ["", "0.1", "0.2"])
