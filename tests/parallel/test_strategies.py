"""Compares every strategy on real ranks with a single process, on TTS stage 2 with its critic, in float32."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import (
    SHORT,
    STAGE2,
    cli,
    column,
    few_clips,
    finish,
    options,
    reaches,
    replays_exactly,
    resume,
    spawn,
    tensors,
    train,
)

from runner.runs.store import Store

# With 3 micro-batches on 2 ranks, both ranks accumulate gradients and one runs a filler micro-batch.
TWENTY = ("train.steps=20", "train.global_batch=3", "train.micro_batch=1", "checkpoint.every=18", "model.blocks=2")
TWENTY += ("objective.adversarial.critic.layers=1", "data.held_out=0.25", "sample.count=2")


def layout(kind, ranks, *settings):
    return (f"parallel.type={kind}", f"parallel.processes_per_node={ranks}", *(f"parallel.{s}" for s in settings))


def case(name, settings, *, weights=1, optimizer=1, mark=pytest.mark.exhaustive):
    """`weights` and `optimizer` are the expected shard counts of the main network's weights and optimizer state."""
    return pytest.param(settings, weights, optimizer, id=name, marks=[mark])


STRATEGIES = [
    case("ddp", layout("ddp", 3)),
    case("fsdp", layout("fsdp", 3), weights=3, optimizer=3, mark=pytest.mark.long),
    case("fsdp-gradients", layout("fsdp", 2, "sharding=gradients", 'replicate=["critic"]'), weights=2, optimizer=2),
    case(
        "fsdp-hybrid-sequence",
        layout("fsdp", 4, "sharding=hybrid", "shard_size=2", "sequence=2"),
        weights=2,
        optimizer=2,
    ),
    case("fsdp-offload", layout("fsdp", 2, "offload=true"), weights=2, optimizer=2),
    case("zero1", layout("deepspeed", 3, "zero_stage=1"), optimizer=3),
    case("zero2", layout("deepspeed", 3, "zero_stage=2"), optimizer=3, mark=pytest.mark.full),
    case("zero2-offload", layout("deepspeed", 2, "zero_stage=2", "offload=true"), optimizer=2),
    case("zero3", layout("deepspeed", 3, "zero_stage=3"), weights=3, optimizer=3),
    case("zero3-offload", layout("deepspeed", 2, "zero_stage=3", "offload=true"), weights=2, optimizer=2),
    case("sequence", layout("ddp", 2, "sequence=2"), mark=pytest.mark.full),
]


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """Return the run store, and the settings that both stages share."""
    folder = tmp_path_factory.mktemp("strategies")
    return Store(folder / "runs"), (*SHORT, "model.blocks=2", f"data.uri={few_clips(folder / 'data', 16)}")


@pytest.fixture(scope="module")
def plain(stages):
    return train(stages[0], STAGE2, *TWENTY, set_all=stages[1])


@contextlib.contextmanager
def measuring(folder):
    """Record the bytes of storage that each rank holds for the main network's weights, EMA and optimizer state."""
    from runner.train.session import Session

    def held(found):
        local = (getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor)) for tensor in found)
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in local}.values())

    def measured(session, stop, train=Session.train):
        code, networks = train(session, stop), session.networks
        state = networks.trained["model"].optimizer._torch.state.values()
        sizes = {name: held(networks.modules[name].parameters()) for name in ("model", "model.ema")}
        sizes["optimizer"] = held(entries["exp_avg"] for entries in state)
        torch.save(sizes, folder / f"{session.world.rank}.pt")
        return code

    with mock.patch.object(Session, "train", measured):
        yield


@pytest.mark.parametrize(("settings", "weights", "optimizer"), STRATEGIES)
def test_a_strategy_shards_matches_one_process_and_resumes_exactly(
    stages, plain, tmp_path, settings, weights, optimizer
):
    run = train(stages[0], STAGE2, *TWENTY, *settings, set_all=stages[1], around=partial(measuring, tmp_path))
    for key in ("loss", "loss/critic"):
        assert column(run, key) == pytest.approx(column(plain, key), abs=1e-4)
    for key in ("grad_norm", "grad_norm/critic"):
        assert column(run, key)[:3] == pytest.approx(column(plain, key)[:3], rel=1e-3)
    assert run.metrics()[-1]["eval/loss"] == pytest.approx(plain.metrics()[-1]["eval/loss"], abs=1e-4)
    assert (run.samples / "step-00000020").names() == ["0.wav", "1.wav", "index.json"]
    for part in ("weights", "ema", "optimizer"):
        assert {k: v.shape for k, v in tensors(run, part).items()} == {
            k: v.shape for k, v in tensors(plain, part).items()
        }

    whole = sum(tensor.nbytes for tensor in tensors(plain, "ema").values())
    for rank in range(run.latest().spec.manifest.parallel.world_size):
        sizes = torch.load(tmp_path / f"{rank}.pt")
        expected = {"model": whole / weights, "model.ema": whole / weights, "optimizer": whole / optimizer}
        assert sizes == pytest.approx(expected, rel=0.05)
    shards = [shard for entry in run.checkpoint().index["optimizer"].values() for shard in entry["pieces"]]
    assert len({file.split("-")[1] for file, _, _ in shards}) == optimizer
    replays_exactly(run, 18)


@pytest.mark.long
@pytest.mark.full
def test_one_run_moves_from_fsdp_to_zero_3_to_one_process(stages):
    store, settings = stages[0], (*TWENTY, "train.steps=1000")
    place, run = ("--runs", store.folder), store.run("mover")

    def stop_after(steps, process):
        reaches(run, steps)
        assert cli("stop", "mover", *place).code == 0
        finish(process, code=75)
        return run.status()["step"]

    arguments = [*options("--set-all", stages[1]), *options("--set", [*settings, *layout("fsdp", 2)])]
    first = stop_after(2, spawn("launch", STAGE2, "--run-id", "mover", *place, *arguments))
    zero = options("--set", layout("deepspeed", 3, "zero_stage=3"))
    second = stop_after(first + 2, spawn("resume", "mover", *place, *zero))
    last = max(24, second + 2)
    resume(run, *layout("ddp", 1), stop_after=last)
    unbroken = train(store, STAGE2, *settings, set_all=stages[1], stop_after=last)
    assert [attempt.read("choices")["choices"]["strategy"] for attempt in run.attempts()] == [
        "fsdp",
        "deepspeed",
        "ddp",
    ]
    assert column(run, "loss") == pytest.approx(column(unbroken, "loss"), abs=1e-3)
