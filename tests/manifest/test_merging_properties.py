"""Property tests of merging and `--set`."""

import json

from helpers import TOY
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner.errors import UserError
from runner.manifest.resolve import amend, resolve
from runner.manifest.runspec import RunSpec
from runner.runs.comparison import flat_settings

without_health_checks = settings(suppress_health_check=list(HealthCheck))
text = st.text(st.characters(codec="utf-8", exclude_characters="\x7f"), min_size=1, max_size=12)
VALUES = {
    "seed": st.integers(0, 2**63 - 1),
    "train.steps": st.integers(1, 10**9),
    "train.compile": st.booleans(),
    "optimizer.lr": st.floats(0, 1e30),
    "optimizer.betas": st.lists(st.floats(0, 0.999), min_size=2, max_size=2),
    "log.project": text,
    "launch.env.A": st.just("") | text,
    "objective.spike_steps": st.lists(st.integers(0, 99), max_size=3),
}
layers = st.fixed_dictionaries({}, optional=VALUES)


def assignments(layer):
    return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in layer.items()]


def manifest(folder, name, layer, *first_lines):
    (folder / "toy.toml").write_text(TOY)
    (folder / name).write_text("\n".join([*first_lines, *assignments(layer)]), "utf-8")
    return folder / name


def value_of(spec, key):
    table = spec.manifest.dump()
    for part in key.split("."):
        table = table.get(part)
    return table


@without_health_checks
@given(st.lists(layers, min_size=5, max_size=5))
def test_each_key_has_the_value_of_the_last_layer_that_sets_it(tmp_path, stack):
    first, second, own, all_stages, last = stack
    manifest(tmp_path, "a.toml", first), manifest(tmp_path, "b.toml", second)
    file = manifest(tmp_path, "own.toml", own, 'extends = ["toy.toml", "a.toml", "b.toml"]')
    spec, plain = resolve(file, assignments(last), assignments(all_stages)), resolve(tmp_path / "toy.toml")
    stated = first | second | own | all_stages | last
    assert {key: value_of(spec, key) for key in VALUES} == {
        key: stated.get(key, value_of(plain, key)) for key in VALUES
    }
    assert RunSpec.load(json.loads(json.dumps(spec.dump()))) == spec


@without_health_checks
@given(layers, st.randoms(use_true_random=False))
def test_set_equals_the_same_lines_in_a_file_in_any_order_and_on_resume(tmp_path, layer, rng):
    in_file = resolve(manifest(tmp_path, "own.toml", layer, 'extends = "toy.toml"', 'name = "toy"'))
    options = rng.sample(assignments(layer), len(layer))
    assert resolve(tmp_path / "toy.toml", options) == in_file == amend(resolve(tmp_path / "toy.toml"), options)


@without_health_checks
@given(layers.filter(lambda layer: layer.keys() - {"train.steps", "optimizer.lr"}))
def test_unset_removes_what_a_parent_set(tmp_path, layer):
    layer = {key: value for key, value in layer.items() if key not in ("train.steps", "optimizer.lr")}
    manifest(tmp_path, "a.toml", layer, 'extends = "toy.toml"')
    file = manifest(tmp_path, "own.toml", {"unset": [*layer], "name": "toy"}, 'extends = "a.toml"')
    assert resolve(file) == resolve(tmp_path / "toy.toml")


@without_health_checks
@given(st.data())
def test_any_option_gives_a_run_or_a_message(tmp_path, data):
    file = manifest(tmp_path, "own.toml", {}, 'extends = "toy.toml"')
    keys = sorted(
        {*flat_settings(resolve(file).manifest), "unset", "extends", "sweep", "sweep.seed", "init.from", "train"}
    )
    odd = st.sampled_from(
        ["[]", "{}", "[[1]]", "{a=1}", "-1", "nan", "1e999", "9" * 5000, "1979-05-27", "[" * 999, "\0"]
    )
    options = st.tuples(st.sampled_from(keys) | text, odd | text).map("=".join)
    for _ in range(5):
        try:
            spec = resolve(file, data.draw(st.lists(options, min_size=1, max_size=2)))
        except UserError as error:
            assert str(error)
        else:
            assert RunSpec.load(json.loads(json.dumps(spec.dump()))) == spec
