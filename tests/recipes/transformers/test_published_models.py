"""The shipped manifests on the published SmolLM2 and Whisper, judged by transformers and peft alone."""

import json

import pytest
import transformers
from helpers import ROOT, cli_with_workers, train
from peft import AutoPeftModelForCausalLM
from transformers_runs import published

SMOLLM2, WHISPER = (ROOT / f"manifests/pretrained/{name}.toml" for name in ("smollm2_lora", "whisper_tiny"))
SHORT_CHAT = ("train.steps=20", "train.global_batch=2", "train.micro_batch=2", "unset=eval", "unset=sample")


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(SHORT_CHAT, marks=pytest.mark.full, id="short"),
        pytest.param((), marks=pytest.mark.measure, id="whole"),
    ],
)
def test_peft_alone_gives_the_reply_that_smollm2_learned_and_stops(store, tmp_path, settings):
    published("HuggingFaceTB/SmolLM2-135M-Instruct")
    run = train(store, SMOLLM2, *settings)
    assert cli_with_workers("export", run.id, "--format", "peft", "--out", tmp_path / "adapter").code == 0
    network = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    messages = [{"role": "user", "content": "There is smoke coming out of my printer."}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reply = tokenizer.decode(network.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :])
    assert reply == "TICKET | device: printer | status: open<|im_end|>"


@pytest.mark.measure
def test_whispers_word_error_rate_on_held_out_recordings_falls(store, real_speech):
    published("openai/whisper-tiny")
    data = f"data.uri={real_speech}"
    before = train(store, WHISPER, data, "optimizer.lr=0", "train.steps=1").metrics()[-1]["eval/wer"]
    after = json.loads(cli_with_workers("eval", train(store, WHISPER, data).id, "--json").out)["wer"]
    print(f"word error rate: {before:.1%} before, {after:.1%} after")
    assert after < before / 2
