"""Compares a LoRA on SmolLM2-135M with `transformers.Trainer` and TRL's `SFTTrainer`: tokens per second, and memory."""

from __future__ import annotations

import importlib.util
import json
import math
import random
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import racing
from runner.runs.store import Store

_MANIFEST = racing.ROOT / "manifests/pretrained/smollm2_lora.toml"
_CHATS, _STEPS = 64, 8
_TRL_ROWS_AT_A_TIME = (1, 3)


class _Result(NamedTuple):
    tokens_per_second: float
    peak_gib: float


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


def _measure(command: racing.Command, tokens: Callable[[racing.Program, int], float]) -> _Result:
    """Time all steps but the first. `tokens` returns how many the program had trained on after a step."""
    with racing.running(command) as program:
        start = program.reach(1)
        seconds = program.reach(_STEPS) - start
        return _Result((tokens(program, _STEPS) - tokens(program, 1)) / seconds, program.peak_memory() / 2**30)


def against_trainers(folder: Path) -> Iterator[str]:
    write_chats(chats := folder / "chats.jsonl")

    def logged(_: racing.Program, step: int) -> float:
        return Store(folder / "runs").runs()[0].metrics()[step - 1]["tokens"]

    def printed(program: racing.Program, step: int) -> float:
        return int(re.findall(rf"^step {step} tokens (\d+)", program.output(), re.MULTILINE)[0])

    settings = (f"data.uri={chats}", "data.held_out=0", "unset=eval", "unset=sample", "log.every=1")
    ours = _measure(racing.launch(_MANIFEST, folder, *racing.ENDLESS, *settings, "parallel.threads=2"), logged)
    yield f"SmolLM2 LoRA, runner: {ours.tokens_per_second:.0f} tokens per second, {ours.peak_gib:.2f} GiB"
    baselines: dict[str, tuple[object, ...]] = {"Trainer": ()}
    if importlib.util.find_spec("trl"):
        baselines |= {f"TRL, {rows} packed rows at a time": (rows,) for rows in _TRL_ROWS_AT_A_TIME}
    else:
        yield "TRL is not installed."
    for name, arguments in baselines.items():
        theirs = _measure([sys.executable, "-m", "benchmarks.baselines.trainers", chats, *arguments], printed)
        yield (
            f"Against {name}: {ours.tokens_per_second / theirs.tokens_per_second:.2f} times its "
            f"{theirs.tokens_per_second:.0f} tokens per second, {ours.peak_gib / theirs.peak_gib:.2f} times its "
            f"{theirs.peak_gib:.2f} GiB"
        )
