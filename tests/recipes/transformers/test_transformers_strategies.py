"""The recipe on several real ranks against a single process. CI runs two of the cases, rotating by commit."""

import itertools

import pytest
from helpers import assert_equal_up_to_rounding, replays_exactly, train
from rotation import commit_number, marked, rotate
from transformers_runs import write_case

LAYOUTS = {
    "ddp": ("type=ddp",),
    "fsdp": ("type=fsdp",),
    "zero2": ("type=deepspeed", "zero_stage=2"),
    "zero3": ("type=deepspeed", "zero_stage=3"),
}
MODELS = {
    "gpt2": ("gpt2", ()),
    "gpt2_qlora": ("gpt2", ("lora.rank=2", "precision.frozen=nf4", "train.activation_checkpointing=true")),
    "gpt2_head": ("gpt2", ("lora.rank=2", 'lora.targets=["lm_head", "*.c_attn"]', "objective.chunk_tokens=32")),
    "llama_compiled": ("llama", ("train.compile=true", "lora.rank=2")),
    "mixtral": ("mixtral", ()),
    "t5": ("t5", ()),
    "t5_qlora": ("t5", ("lora.rank=2", "precision.frozen=int8")),
    "whisper": ("whisper", ("train.activation_checkpointing=true",)),
    "whisper_lora": ("whisper", ("lora.rank=2",)),
}
CASES = list(itertools.product(MODELS, LAYOUTS))
IN_CI = rotate([case for case in CASES if "compiled" not in case[0]], 2, commit_number())


@pytest.mark.parametrize(("model", "layout"), marked(CASES, IN_CI))
def test_it_matches_one_process_and_resumes_exactly(store, tmp_path, model, layout):
    model_type, own = MODELS[model]
    manifest = write_case(model_type, tmp_path)
    # The ranks have different numbers of chunks, and one of them runs a micro-batch of zero weight.
    settings = ["objective.chunk_tokens=3", "data.held_out=0.25", "eval={}", "optimizer.lr=1e-3", *own]
    settings += ["sample.count=2", "sample.max_new_tokens=4"]
    alone = train(store, manifest, *settings)
    run = train(
        store, manifest, *settings, "parallel.processes_per_node=2", *(f"parallel.{s}" for s in LAYOUTS[layout])
    )
    assert_equal_up_to_rounding(run, alone)
    assert len({(each.samples / "step-00000004/1.txt").read() for each in (run, alone)}) == 1
    replays_exactly(run, 2)
