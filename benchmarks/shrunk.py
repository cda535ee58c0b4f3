"""Each recipe scaled down, with its frozen encoders, on random weights and data of mixed lengths and shapes.

The trained and the frozen networks are scaled down alike, to about a sixteenth of the published width and an eighth of
the depth. Images have about a quarter of the published side length. Each function writes the encoders and the data into
a folder, and returns a manifest with the settings that point to them.
"""

from __future__ import annotations

import csv
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.racing import ROOT
from benchmarks.word_tokenizer import SPECIAL, VOCABULARY, WORDS, tokenizer
from runner.manifest.resolve import resolve
from runner.media.audio import Audio, read_audio
from runner.media.video import write_video
from runner.recipes.next_scale.tokenizer.model import Tokenizer
from runner.storage import Location

Case = tuple[Path, list[str]]
_MANIFESTS = ROOT / "manifests"
_ROWS = 48


def _layers(width: int, count: int, factor: float = 4) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": int(factor * width), "num_hidden_layers": count}
    return {**sizes, "num_attention_heads": max(1, width // 64)}


def _clip_text(folder: Path, suffix: str, width: int, count: int) -> None:
    tokens = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.CLIPTextConfig(**_layers(width, count), **tokens)
    transformers.CLIPTextModel(config).save_pretrained(folder / f"text_encoder{suffix}")
    tokenizer("<s> $A </s>", 77).save_pretrained(folder / f"tokenizer{suffix}")


def _caption(max_words: int) -> str:
    return " ".join(random.choices(WORDS.split(), k=random.randint(5, max_words)))


def _table(folder: Path, columns: str, rows: Sequence[Sequence[Any]]) -> str:
    with (folder / "metadata.csv").open("w") as file:
        csv.writer(file).writerows([columns.split(), *rows])
    return f"data.uri={folder / 'metadata.csv'}"


def _precomputed_latents(folder: Path, column: str, shapes: Sequence[tuple[int, int, int]], words: int) -> str:
    for row in range(_ROWS):
        np.save(folder / f"{row}.npy", torch.randn(16, *shapes[row % len(shapes)]).numpy())
    return _table(folder, f"{column} text", [(f"{row}.npy", _caption(words)) for row in range(_ROWS)])


def _model(*settings: str) -> list[str]:
    return [f"model.{setting}" for setting in settings]


def tts(folder: Path) -> Case:
    """Utterances of 1 to 12 of the demo's digits."""
    with (demo := ROOT / "runner/demo/speech/metadata.csv").open() as table:
        digits = list(csv.DictReader(table))
    rows = []
    for row in range(1152):
        chosen = random.choices(digits, k=1 + row % 12)
        clips = [read_audio(Location.of(demo.parent / digit["file_name"]), 10, "") for digit in chosen]
        (folder / f"{row}.wav").write_bytes(Audio(torch.cat([clip.samples for clip in clips]), clips[0].rate).wav())
        rows.append((f"{row}.wav", " ".join(digit["text"] for digit in chosen), "anyone"))
    settings = [_table(folder, "file_name text speaker", rows), "data.buckets.lengths=[32, 64, 96, 128, 160]"]
    settings += ["unset=init", "unset=eval", "data.held_out=0", "model.speaker.encoder.per_speaker=false"]
    settings += ["objective.adversarial.features=live"]
    return _MANIFESTS / "tts_stage2.toml", settings


def hunyuan(folder: Path) -> Case:
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**_layers(64, 3), image_size=336, patch_size=14),
        text_config=transformers.LlamaConfig(**_layers(256, 4, 3.5), vocab_size=len(VOCABULARY)),
        image_token_index=SPECIAL.index("<image>"),
        pad_token_id=0,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder / "text_encoder")
    tokenizer("<s> $A", 1024).save_pretrained(folder / "tokenizer")
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size=336)
    processor.save_pretrained(folder / "image_processor")
    _clip_text(folder, "_2", 48, 2)
    vae = diffusers.AutoencoderKLHunyuanVideo(block_out_channels=(8, 16, 32, 32), layers_per_block=1, norm_num_groups=4)
    vae.save_pretrained(folder / "vae")
    settings = _model("heads=3", "head_size=64", "rotary=[8,28,28]", "blocks=2", "single_blocks=5", "pixel_frames=17")
    settings += _model("reads=latents", "vae.type=hunyuan", "text.type=llava_clip", "text.max_tokens=256")
    settings += _model(
        "text.width=256", "text.pooled_width=48", f"vae.pretrained={folder}", f"text.pretrained={folder}"
    )
    data = _precomputed_latents(folder, "npy_save_path", [(5, 16, 16), (5, 12, 20), (3, 20, 12)], 120)
    settings += [data, "data.buckets.sizes=[[128, 128]]", "unset=init", "lora.rank=4"]
    return _MANIFESTS / "hunyuan_i2v_lora.toml", [*settings, "train.global_batch=1", "train.micro_batch=1"]


def pyramid(folder: Path) -> Case:
    sizes = {"d_model": 256, "d_kv": 64, "d_ff": 640, "num_layers": 3, "num_heads": 4}
    config = transformers.T5Config(vocab_size=len(VOCABULARY), feed_forward_proj="gated-gelu", **sizes)
    transformers.T5EncoderModel(config).save_pretrained(folder / "text_encoder_2")
    tokenizer("$A </s>", 512).save_pretrained(folder / "tokenizer_2")
    _clip_text(folder, "", 48, 2)
    settings = _model("heads=2", "head_size=64", "rotary=[16,24,24]", "pixel_frames=33", "reads=latent")
    settings += _model("vae.type=pyramid", f"vae.pretrained={folder}", "text.type=t5_clip", f"text.pretrained={folder}")
    settings += _model("text.width=256", "text.pooled_width=48", "text.max_tokens=128")
    # With precomputed latents the VAE is never loaded, but its folder must exist.
    (folder / "causal_video_vae").mkdir()
    (folder / "causal_video_vae/config.json").write_text("{}")
    settings += [
        _precomputed_latents(folder, "latent", [(5, 16, 24), (3, 16, 24)], 80),
        "data.buckets.sizes=[[192, 128]]",
    ]
    return _MANIFESTS / "pyramid_flow.toml", [*settings, "unset=ema", "train.global_batch=4", "train.micro_batch=4"]


def multiview(folder: Path) -> Case:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = diffusers.AutoencoderKL(block_out_channels=[8, 16, 32, 32], layers_per_block=1, norm_num_groups=4, **blocks)
    vae.save_pretrained(folder / "vae")
    _clip_text(folder, "", 48, 2)
    config = transformers.CLIPVisionConfig(**_layers(80, 4), image_size=224, patch_size=14, projection_dim=64)
    transformers.CLIPVisionModelWithProjection(config).save_pretrained(folder / "models/image_encoder")
    clips = []
    for row in range(8):
        for view in range(4):
            frames = torch.randint(256, (16 + row, 3, 64 + 16 * (row % 3), 96), dtype=torch.uint8)
            (folder / f"{row}-{view}.mp4").write_bytes(write_video(frames, 8))
        files, angle = [f"{row}-{view}.mp4" for view in range(4)], {"elv": 15, "azi_start": 10 * row}
        clips.append({"data_path": files, "text_prompt": _caption(40), "angle": angle})
    (folder / "clips.json").write_text(json.dumps(clips))
    settings = _model("widths=[24,40,80,80]", "views=4", "frames=16", "source_frames=16", "size=[64,64]")
    settings += _model("vae.type=image", "vae.channels=4", "picture.type=clip", "picture.width=64")
    settings += _model("text.type=clip_padded", "text.width=48", "text.max_tokens=77")
    settings += _model(*(f"{part}.pretrained={folder}" for part in ("vae", "text", "picture")))
    settings += [f"data.uri={folder / 'clips.json'}", 'train.only=["*i2v.*", "*motion_modules.*"]']
    return _MANIFESTS / "multiview_video.toml", [*settings, "train.global_batch=1", "train.micro_batch=1"]


def next_scale(folder: Path) -> Case:
    _clip_text(folder, "", 64, 3)
    for row in range(_ROWS):
        pixels = torch.randint(256, (256 + 64 * (row % 3), 320, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(folder / f"{row}.jpg")
    settings = _model("scales=[1,2,3,4]", "depth=4", "heads=2", "head_size=64")
    settings += _model("tokenizer.width=8", "tokenizer.multipliers=[1,1,2,2,4]", "tokenizer.vocabulary=256")
    settings += _model(f"tokenizer.pretrained={folder / 'tokenizer.pth'}", f"text.pretrained={folder}")
    settings += _model("text.type=clip", "text.max_tokens=77")
    settings += [_table(folder, "file_name text", [(f"{row}.jpg", _caption(60)) for row in range(_ROWS)])]
    settings += [f"unset={key}" for key in ("init", "eval", "checkpoint.best", "objective.progressive")]
    settings += ["data.held_out=0", "train.global_batch=16", "train.micro_batch=16"]
    model: Any = resolve(manifest := _MANIFESTS / "next_scale_t2i.toml", settings).manifest.model
    torch.save(Tokenizer(model.tokenizer, model.scales).state_dict(), folder / "tokenizer.pth")
    return manifest, settings
