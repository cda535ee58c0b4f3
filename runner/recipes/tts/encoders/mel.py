"""The codec and the speaker encoder that need no weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.plugin import Audio, GeneratedOutput, normal
from runner.recipes.tts.encoders.base import AudioClip
from runner.recipes.tts.encoders.config import MelBands, MelCodec, MelStatistics

PEAK = 0.9
FLOOR = 1e-3
MOMENTUM = 0.99


class Analysis:
    def __init__(self, spec: MelBands) -> None:
        self._spec = spec
        self._window = torch.hann_window(spec.window)
        # Triangles of height 1, evenly spaced on the HTK mel scale.
        top = 2595 * math.log10(1 + spec.sample_rate / 2 / 700)
        corners = 700 * (10 ** (torch.linspace(0, top, spec.bands + 2) / 2595) - 1)
        hertz = torch.fft.rfftfreq(spec.window, 1 / spec.sample_rate)
        left, middle, right = corners[:-2, None], corners[1:-1, None], corners[2:, None]
        self.filters = torch.minimum((hertz - left) / (middle - left), (right - hertz) / (right - middle)).clamp(min=0)

    def stft(self, wave: Tensor) -> Tensor:
        spec = self._spec
        return torch.stft(wave, spec.window, spec.hop, window=self._window, pad_mode="constant", return_complex=True)

    def istft(self, spectrum: Tensor) -> Tensor:
        return torch.istft(spectrum, self._spec.window, self._spec.hop, window=self._window)

    def log_mel(self, audio: Audio) -> Tensor:
        """[frames, bands] of the clip at a fixed peak level."""
        wave = F.pad(audio.at(self._spec.sample_rate), (0, 1))
        wave = wave * (PEAK / wave.abs().max().clamp(min=1e-8))
        return (self.filters @ self.stft(wave).abs()).clamp(min=FLOOR).log().T


class Mel:
    def __init__(self, spec: MelCodec) -> None:
        self._spec, self._analysis = spec, Analysis(spec)
        self.frame_rate, self.channels = spec.sample_rate / (spec.hop * spec.stack), spec.bands

    def encode(self, clip: AudioClip) -> Tensor:
        mel, stack = self._analysis.log_mel(clip.audio), self._spec.stack
        mel = F.pad(mel, (0, 0, 0, max(0, stack - len(mel))), value=math.log(FLOOR))
        return mel[: len(mel) // stack * stack].reshape(-1, self._spec.size)

    def decode(self, latents: Tensor) -> GeneratedOutput:
        with torch.autocast("cpu", enabled=False):
            return GeneratedOutput(".wav", self._griffin_lim(latents).wav())

    def _griffin_lim(self, latents: Tensor) -> Audio:
        analysis = self._analysis
        # No signal within [-1, 1] is louder than this; an untrained model's output could overflow.
        mel = latents.reshape(-1, self.channels).nan_to_num().clamp(max=2 * math.log(self._spec.window)).exp().T
        magnitude = (torch.linalg.pinv(analysis.filters) @ F.pad(mel, (0, int(mel.shape[1] < 2)))).clamp(min=0)
        phase = torch.view_as_complex(normal((*magnitude.shape, 2), "griffin-lim")).sgn()
        previous = torch.zeros_like(phase)
        for _ in range(self._spec.griffin_lim_rounds):
            rebuilt = analysis.stft(analysis.istft(magnitude * phase))
            phase, previous = (rebuilt - MOMENTUM / (1 + MOMENTUM) * previous).sgn(), rebuilt
        wave = analysis.istft(magnitude * phase)
        return Audio(wave / wave.abs().max().clamp(min=1), self._spec.sample_rate)


class BandStatistics:
    def __init__(self, spec: MelStatistics) -> None:
        self._min_seconds, self._analysis = spec.min_seconds, Analysis(spec)

    def encode(self, clip: AudioClip) -> Tensor | None:
        if clip.audio.seconds < self._min_seconds:
            return None
        mel = self._analysis.log_mel(clip.audio)
        return torch.cat([mel.mean(0), mel.std(0, correction=0)])
