"""What a codec and a speaker encoder are, and the two that only read stored arrays."""

import io
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from runner.plugin import READER_VERSION, Audio, File, GeneratedOutput, LoadedFile, Unreadable, read_array, read_audio
from runner.recipes.tts.encoders.config import PrecomputedCodec, PrecomputedSpeaker


@dataclass
class AudioClip:
    """A file, decoded at most once however many encoders read it."""

    file: File
    max_seconds: float
    too_long: str

    @cached_property
    def audio(self) -> Audio:
        return read_audio(self.file, self.max_seconds, self.too_long)


def sample_file(sample: GeneratedOutput) -> File:
    return LoadedFile(f"sample{sample.suffix}", sample.contents, READER_VERSION)


class Codec(Protocol):
    """It may have `encode_batch`, which takes and gives a list."""

    @property
    def frame_rate(self) -> float:
        """Latent frames a second."""

    @property
    def channels(self) -> int:
        """D, or a divisor of it where a frame joins several of the same kind. Standardisation is by channel."""

    def encode(self, clip: AudioClip) -> Tensor:
        """[frames, D], float32, on the CPU."""

    def decode(self, latents: Tensor) -> GeneratedOutput: ...


class SpeakerEncoder(Protocol):
    def encode(self, clip: AudioClip) -> Tensor | None:
        """[E], float32, on the CPU. None for a clip that is too short."""


class StoredLatents:
    def __init__(self, spec: PrecomputedCodec) -> None:
        self.frame_rate, self.channels = spec.frame_rate, spec.dim
        self._layout = spec.layout

    def encode(self, clip: AudioClip) -> Tensor:
        return self.read(clip.file)[0]

    def read(self, file: File) -> tuple[Tensor, bool]:
        """The latents as [frames, dim], and whether they are stored transposed."""
        stored, dim = read_array(file), self.channels
        latents = stored[0] if stored.ndim == 3 and len(stored) == 1 else stored
        if latents.ndim == 2 and latents.numel():
            if self._layout != "channels_first" and latents.shape[1] == dim:
                return latents, False
            if self._layout != "frames_first" and latents.shape[0] == dim:
                return latents.T.contiguous(), True
        shapes = {"frames_first": f"[frames, {dim}]", "channels_first": f"[{dim}, frames]"}
        expected = shapes.get(self._layout) or " or ".join(shapes.values())
        raise Unreadable(f"has shape {list(stored.shape)}, where model.codec.dim and .layout ask for {expected}")

    def concatenated(self, files: list[File]) -> File:
        """The latents of the rows that a merged row names, as one file."""
        latents = torch.cat([self.read(file)[0] for file in files])
        return sample_file(self.decode(latents.T if self._layout == "channels_first" else latents))

    def decode(self, latents: Tensor) -> GeneratedOutput:
        file = io.BytesIO()
        np.save(file, latents.numpy())
        return GeneratedOutput(".npy", file.getvalue())


class StoredVectors:
    def __init__(self, spec: PrecomputedSpeaker) -> None:
        self._size = spec.dim

    def encode(self, clip: AudioClip) -> Tensor | None:
        stored = read_array(clip.file)
        if stored.numel() != self._size or stored.squeeze().ndim > 1:
            raise Unreadable(f"has shape {list(stored.shape)}, where model.speaker.encoder.dim asks for [{self._size}]")
        return stored.flatten() if stored.any() else None
