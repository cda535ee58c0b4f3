"""Train manifests/pretrained/ddpm_lora.toml on a folder of photographs, and score its export without runner.

    python -m benchmarks.ddpm_lora FOLDER [--sheet FILE.png] [--set KEY=VALUE]...

Exits with 1 if the launch takes 5 minutes or more, or if the denoising error falls by less than 15%.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from diffusers import DDPMPipeline
from PIL import Image, ImageOps
from safetensors.torch import load_file

MANIFEST = Path(__file__).parents[1] / "manifests/pretrained/ddpm_lora.toml"
MAX_SECONDS, MIN_REDUCTION = 300, 0.15
TIMESTEPS = range(10, 1000, 20)
_SIDE, _ENLARGED = 32, 128


@torch.no_grad()
def denoising_error(pipeline: Any, images: list[Image.Image]) -> float:
    """Return the mean squared error of the predicted noise over evenly spaced timesteps, with fixed noise."""
    clean = torch.from_numpy(np.array(images)).permute(0, 3, 1, 2) / 127.5 - 1
    generator, errors = torch.Generator().manual_seed(0), []
    for timestep in map(torch.tensor, TIMESTEPS):
        noise = torch.randn(clean.shape, generator=generator)
        prediction = pipeline.unet(pipeline.scheduler.add_noise(clean, noise, timestep), timestep).sample
        errors.append((prediction - noise).square().mean().item())
    return float(np.mean(errors))


def load_adapter(unet: Any, file: Path) -> None:
    """Add an exported adapter to the UNet with peft."""
    tensors = load_file(file)
    ranks = {key.removesuffix(".lora_A.weight"): len(tensor) for key, tensor in tensors.items() if "lora_A" in key}
    rank = max(ranks.values())
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(ranks)), unet)
    assert not peft.set_peft_model_state_dict(unet, tensors).unexpected_keys


def contact_sheet(*rows: list[Image.Image]) -> Image.Image:
    """Return the images in a grid, enlarged."""
    sheet = Image.new("RGB", (_ENLARGED * max(map(len, rows)), _ENLARGED * len(rows)), "white")
    for top, row in enumerate(rows):
        for left, image in enumerate(row):
            sheet.paste(image.resize((_ENLARGED,) * 2, Image.Resampling.NEAREST), (left * _ENLARGED, top * _ENLARGED))
    return sheet


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sheet", help="write the photographs above the run's samples to this image")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    pipeline = DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
    files = sorted(file for file in arguments.folder.iterdir() if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    images = [ImageOps.fit(ImageOps.exif_transpose(Image.open(file)).convert("RGB"), (_SIDE, _SIDE)) for file in files]
    with tempfile.TemporaryDirectory() as scratch:

        def runner(*command: Any) -> None:
            subprocess.run([sys.executable, "-m", "runner", *command, "--runs", scratch], check=True, stdout=sys.stderr)

        began, settings = time.monotonic(), [f"data.uri={arguments.folder}", *arguments.set]
        runner("launch", MANIFEST, "--run-id", "subject", *(f"--set={setting}" for setting in settings))
        seconds = time.monotonic() - began
        runner("export", "subject", "--format", "diffusers", "--out", f"{scratch}/export")
        before = denoising_error(pipeline, images)
        load_adapter(pipeline.unet, Path(scratch, "export/pytorch_lora_weights.safetensors"))
        after = denoising_error(pipeline, images)
        if arguments.sheet:
            samples = sorted(max(Path(scratch, "subject/samples").glob("step-*")).glob("*.png"))
            contact_sheet(images, [Image.open(file).convert("RGB") for file in samples]).save(arguments.sheet)
    print(f"{arguments.folder.name}: {seconds:.0f} s; error {before:.4f} -> {after:.4f} ({after / before - 1:+.1%})")
    return seconds >= MAX_SECONDS or 1 - after / before < MIN_REDUCTION


if __name__ == "__main__":
    sys.exit(main())
