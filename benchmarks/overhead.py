"""Measures the time that runner adds to a small model's step, and to the start of a command."""

import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import racing
from benchmarks.racing import ENDLESS, RUNNER, TTS

_SETTINGS = (*ENDLESS, "unset=eval")


def check(folder: Path) -> Iterator[str]:
    commands = ([*RUNNER, "check", TTS.with_name("tts_stage2.toml")], [sys.executable, "-c", "import torch"])
    pairs = [(racing.seconds_to_end(commands[0]), racing.seconds_to_end(commands[1])) for _ in range(8)]
    yield f"runner check, against importing torch: {racing.compared(pairs[1:])}"


def start(folder: Path) -> Iterator[str]:
    ours = racing.launch(TTS, folder, *ENDLESS, "log.every=1")
    bare = racing.torchrun(1, "benchmarks.baselines.tuned", _network_and_rows(folder), 1)
    pairs = [(racing.seconds_to_step(ours), racing.seconds_to_step(bare)) for _ in range(6)]
    yield f"Command to first step, against bare torchrun: {racing.compared(pairs[1:])}"


def step(folder: Path) -> Iterator[str]:
    file = _network_and_rows(folder)
    baselines = ["tuned", *(["under_lightning"] if importlib.util.find_spec("lightning") else [])]
    for ranks in (1, 2):
        layout = (f"parallel.processes_per_node={ranks}", f"train.global_batch={16 * ranks}")
        commands = [racing.launch(TTS, folder, *_SETTINGS, *layout)]
        commands += [racing.torchrun(ranks, f"benchmarks.baselines.{name}", file, 10) for name in baselines]
        ours, plain, *lightning = racing.seconds_per_step(commands, warm_up=50, seconds=25)
        lightning_text = f"Lightning {lightning[0] / plain:.3f}" if lightning else "Lightning is not installed"
        times = f"{1000 * ours:.1f} ms against {1000 * plain:.1f} ms"
        yield f"Step time, ranks {ranks}, against a tuned loop: {ours / plain:.3f} ({times}); {lightning_text}"


def ddpm_step(folder: Path) -> Iterator[str]:
    manifest = racing.ROOT / "manifests/pretrained/ddpm_lora.toml"
    for ranks in (1, 2):
        layout = (f"parallel.processes_per_node={ranks}", f"train.global_batch={2 * ranks}")
        commands = [racing.launch(manifest, folder, *ENDLESS, "unset=sample", "log.every=1", *layout)]
        commands += [racing.torchrun(ranks, "benchmarks.baselines.tuned_ddpm")]
        ours, plain = racing.seconds_per_step(commands, warm_up=5, seconds=40)
        times = f"{1000 * ours:.0f} ms against {1000 * plain:.0f} ms"
        yield f"Step time of the DDPM LoRA, ranks {ranks}, against a tuned loop: {ours / plain:.3f} ({times})"


def _network_and_rows(folder: Path) -> Path:
    """Save the network and all training rows to one file for the baseline scripts, and return its path."""
    import torch

    from benchmarks.parts import opened_data
    from runner.manifest.resolve import resolve
    from runner.models.random_init import build_network
    from runner.plugin import MAIN

    manifest = resolve(TTS).manifest
    data, dataset = opened_data(manifest, folder)
    rows = [dataset[row][:2] for row in data.training.tolist()]
    torch.save((build_network(manifest, MAIN), rows), file := folder / "plain.pt")
    return file
