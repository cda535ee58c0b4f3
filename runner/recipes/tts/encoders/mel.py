"""A codec and a speaker encoder that are based on mel spectrograms and need no weights."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from runner.plugin import Audio, GeneratedOutput, normal
from runner.recipes.tts.encoders.base import AudioClip
from runner.recipes.tts.encoders.config import MelBands, MelCodec, MelStatistics

PEAK_AMPLITUDE = 0.9
MIN_MAGNITUDE = 1e-3
GRIFFIN_LIM_MOMENTUM = 0.99


class MelSpectrogram:
    """The STFT, its inverse, and the mel filter bank [bands, frequencies]."""

    def __init__(self, spec: MelBands) -> None:
        self._spec = spec
        self._window = torch.hann_window(spec.window)
        # Triangular filters of height 1, evenly spaced on the HTK mel scale.
        max_mel = 2595 * math.log10(1 + spec.sample_rate / 2 / 700)
        corners = 700 * (10 ** (torch.linspace(0, max_mel, spec.bands + 2) / 2595) - 1)
        hertz = torch.fft.rfftfreq(spec.window, 1 / spec.sample_rate)
        left, middle, right = corners[:-2, None], corners[1:-1, None], corners[2:, None]
        self.filters = torch.minimum((hertz - left) / (middle - left), (right - hertz) / (right - middle)).clamp(min=0)

    def stft(self, waveform: Tensor) -> Tensor:
        spec = self._spec
        return torch.stft(
            waveform, spec.window, spec.hop, window=self._window, pad_mode="constant", return_complex=True
        )

    def istft(self, spectrum: Tensor) -> Tensor:
        return torch.istft(spectrum, self._spec.window, self._spec.hop, window=self._window)

    def log_mel(self, audio: Audio) -> Tensor:
        """Return the log-mel spectrogram [frames, bands] of the peak-normalized audio."""
        waveform = F.pad(audio.at(self._spec.sample_rate), (0, 1))
        waveform = waveform * (PEAK_AMPLITUDE / waveform.abs().max().clamp(min=1e-8))
        return (self.filters @ self.stft(waveform).abs()).clamp(min=MIN_MAGNITUDE).log().T


class GriffinLimCodec:
    """Encodes audio as stacked log-mel frames, and decodes them with the fast Griffin-Lim algorithm."""

    def __init__(self, spec: MelCodec) -> None:
        self._spec, self._spectrogram = spec, MelSpectrogram(spec)
        self.frame_rate, self.channels = spec.sample_rate / (spec.hop * spec.stack), spec.bands

    def encode(self, clip: AudioClip) -> Tensor:
        mel, stack = self._spectrogram.log_mel(clip.audio), self._spec.stack
        mel = F.pad(mel, (0, 0, 0, max(0, stack - len(mel))), value=math.log(MIN_MAGNITUDE))
        return mel[: len(mel) // stack * stack].reshape(-1, self._spec.size)

    def decode(self, latents: Tensor) -> GeneratedOutput:
        with torch.autocast("cpu", enabled=False):
            return GeneratedOutput(".wav", self._griffin_lim(latents).wav())

    def _griffin_lim(self, latents: Tensor) -> Audio:
        spectrogram = self._spectrogram
        # An untrained model's output could overflow in exp(). No waveform within [-1, 1] exceeds this clamp.
        mel = latents.reshape(-1, self.channels).nan_to_num().clamp(max=2 * math.log(self._spec.window)).exp().T
        magnitude = (torch.linalg.pinv(spectrogram.filters) @ F.pad(mel, (0, int(mel.shape[1] < 2)))).clamp(min=0)
        phase = torch.view_as_complex(normal((*magnitude.shape, 2), "griffin-lim")).sgn()
        previous = torch.zeros_like(phase)
        for _ in range(self._spec.griffin_lim_rounds):
            rebuilt = spectrogram.stft(spectrogram.istft(magnitude * phase))
            phase, previous = (rebuilt - GRIFFIN_LIM_MOMENTUM / (1 + GRIFFIN_LIM_MOMENTUM) * previous).sgn(), rebuilt
        waveform = spectrogram.istft(magnitude * phase)
        return Audio(waveform / waveform.abs().max().clamp(min=1), self._spec.sample_rate)


class MelStatisticsEncoder:
    """A speaker encoder whose embedding is the mean and std over time of each log-mel band."""

    def __init__(self, spec: MelStatistics) -> None:
        self._min_seconds, self._spectrogram = spec.min_seconds, MelSpectrogram(spec)

    def encode(self, clip: AudioClip) -> Tensor | None:
        if clip.audio.seconds < self._min_seconds:
            return None
        mel = self._spectrogram.log_mel(clip.audio)
        return torch.cat([mel.mean(0), mel.std(0, correction=0)])
