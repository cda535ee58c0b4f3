"""The codec and speaker encoder interfaces, and the implementations of both that read precomputed arrays."""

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
    """A file whose audio is decoded on first use, and only once however many encoders read it."""

    file: File
    max_seconds: float
    too_long_reason: str

    @cached_property
    def audio(self) -> Audio:
        return read_audio(self.file, self.max_seconds, self.too_long_reason)


def output_as_file(output: GeneratedOutput) -> File:
    """Wrap a generated output as an in-memory file, so that an encoder can read it."""
    return LoadedFile(f"sample{output.suffix}", output.contents, READER_VERSION)


class Codec(Protocol):
    """Converts between audio and latent frames.

    A codec may also define `encode_batch`, which takes a list of clips and returns a list of latents.
    """

    @property
    def frame_rate(self) -> float:
        """Latent frames per second."""

    @property
    def channels(self) -> int:
        """The number of channels that are standardized separately.

        This is the latent size D, or a divisor of it if one latent frame stacks several frames of the same kind.
        """

    def encode(self, clip: AudioClip) -> Tensor:
        """Return the clip's latents, [frames, D], in float32 on the CPU."""

    def decode(self, latents: Tensor) -> GeneratedOutput:
        """Return the file that latents [frames, D] decode to."""


class SpeakerEncoder(Protocol):
    """Computes a speaker embedding from a clip."""

    def encode(self, clip: AudioClip) -> Tensor | None:
        """Return the embedding, [E], in float32 on the CPU, or None if the clip is too short."""


class PrecomputedLatentReader:
    """A codec that reads latents from array files, and writes generated latents as .npy files."""

    def __init__(self, spec: PrecomputedCodec) -> None:
        self.frame_rate, self.channels = spec.frame_rate, spec.dim
        self._layout = spec.layout

    def encode(self, clip: AudioClip) -> Tensor:
        return self.read(clip.file)[0]

    def read(self, file: File) -> tuple[Tensor, bool]:
        """Return the latents as [frames, dim], and whether the file stores them transposed."""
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

    def concatenate(self, files: list[File]) -> File:
        """Concatenate the latents of the rows that a merged row refers to into one in-memory file."""
        latents = torch.cat([self.read(file)[0] for file in files])
        return output_as_file(self.decode(latents.T if self._layout == "channels_first" else latents))

    def decode(self, latents: Tensor) -> GeneratedOutput:
        file = io.BytesIO()
        np.save(file, latents.numpy())
        return GeneratedOutput(".npy", file.getvalue())


class PrecomputedEmbeddingReader:
    """A speaker encoder that reads embeddings from array files. An all-zero array means that there is no speaker."""

    def __init__(self, spec: PrecomputedSpeaker) -> None:
        self._size = spec.dim

    def encode(self, clip: AudioClip) -> Tensor | None:
        stored = read_array(clip.file)
        if stored.numel() != self._size or stored.squeeze().ndim > 1:
            raise Unreadable(f"has shape {list(stored.shape)}, where model.speaker.encoder.dim asks for [{self._size}]")
        return stored.flatten() if stored.any() else None
