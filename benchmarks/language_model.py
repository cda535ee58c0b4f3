"""Compares a LoRA on SmolLM2-135M with `transformers.Trainer` and TRL's `SFTTrainer`: tokens per second, and memory."""

from __future__ import annotations

import importlib.util
import json
import math
import random
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import racing
from runner.runs.store import Store

_MANIFEST = racing.ROOT / "manifests/pretrained/smollm2_lora.toml"
_CHATS, _STEPS = 64, 8


def write_chats(file: Path) -> None:
    """Write chats of one to three exchanges. Their lengths in words are log-normal, around a median of 100."""
    from benchmarks.word_tokenizer import WORDS

    generator, words = random.Random(0), WORDS.split()

    def turn(role: str, length: float) -> dict[str, str]:
        return {"role": role, "content": " ".join(generator.choices(words, k=math.ceil(length)))}

    with file.open("w") as lines:
        for _ in range(_CHATS):
            exchanges = generator.randint(1, 3)
            length = min(400, generator.lognormvariate(math.log(100), 0.7)) / exchanges
            pairs = [(turn("user", length / 3), turn("assistant", 2 * length / 3)) for _ in range(exchanges)]
            print(json.dumps({"messages": [message for pair in pairs for message in pair]}), file=lines)


def _measure(command: racing.Command, tokens: Callable[[racing.Program, int], float]) -> str:
    """Time all steps but the first. `tokens` returns how many the program had trained on after a step."""
    with racing.running(command) as program:
        start = program.reach(1)
        seconds = program.reach(_STEPS) - start
        speed = (tokens(program, _STEPS) - tokens(program, 1)) / seconds
        return f"{speed:.0f} useful tokens per second, {program.peak_memory() / 2**30:.2f} GiB at the peak"


def _logged_tokens(store: Path, _: racing.Program, step: int) -> float:
    return Store(store).runs()[0].metrics()[step - 1]["tokens"]


def _printed_tokens(program: racing.Program, step: int) -> float:
    return int(re.findall(rf"^step {step} tokens (\d+)", program.output(), re.MULTILINE)[0])


def against_trainers(folder: Path) -> Iterator[str]:
    write_chats(chats := folder / "chats.jsonl")
    settings = [*racing.ENDLESS, f"data.uri={chats}", "data.held_out=0", "unset=eval", "unset=sample", "log.every=1"]
    for size, checkpointing in ((8, False), (2, False), (2, True)):
        place = folder / f"{size}-{checkpointing}"
        own = [f"train.micro_batch={size}", f"train.activation_checkpointing={str(checkpointing).lower()}"]
        command = racing.launch(_MANIFEST, place, *settings, "parallel.threads=2", *own)
        found = _measure(command, partial(_logged_tokens, place / "runs"))
        yield f"SmolLM2 LoRA, runner, {size} chats at a time{', checkpointed' * checkpointing}: {found}"
    baseline = [sys.executable, "-m", "benchmarks.baselines.trainers", chats]
    yield f"SmolLM2 LoRA, Trainer, 8 chats at a time: {_measure(baseline, _printed_tokens)}"
    for rows, checkpointing in ((3, False), (1, False), (1, True)):
        command = [*baseline, rows, *["checkpointed"] * checkpointing]
        found = _measure(command, _printed_tokens) if importlib.util.find_spec("trl") else "not installed"
        yield f"SmolLM2 LoRA, TRL, {rows} packed rows at a time{', checkpointed' * checkpointing}: {found}"
