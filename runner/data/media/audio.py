"""Sound files."""

import io
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.data.files import File
from runner.data.interfaces import Skipped, Unreadable
from runner.data.media.arrays import finite

MAX_VALUES = 1 << 30
"""Samples times channels: three hours of stereo at 48 kHz."""
_RATES = range(1000, 768_001)


@dataclass(frozen=True)
class Audio:
    samples: Tensor
    """[time], mono, float32."""
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at(self, rate: int) -> Tensor:
        if rate == self.rate:
            return self.samples
        import soxr

        return torch.from_numpy(soxr.resample(self.samples.numpy(), self.rate, rate))

    def wav(self) -> bytes:
        import soundfile

        file = io.BytesIO()
        soundfile.write(file, self.samples.clamp(-1, 1).numpy(), self.rate, format="WAV", subtype="PCM_16")
        return file.getvalue()


def read_audio(file: File, max_seconds: float, too_long: str) -> Audio:
    """A clip that its header shows to be too long is skipped, for that reason, without being decoded."""
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(file.read())) as sound:
            if sound.frames > max_seconds * sound.samplerate:
                raise Skipped(too_long)
            if sound.frames * sound.channels > MAX_VALUES or sound.samplerate not in _RATES:
                raise Unreadable(f"has more than {MAX_VALUES:,} values, or a rate outside 1 to 768 kHz")
            samples, rate = torch.from_numpy(sound.read(dtype="float32", always_2d=True)), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise Unreadable(f"cannot be decoded as audio ({error.error_string.rstrip('.')})") from error
    if not len(samples):
        raise Unreadable("holds no sound")
    return Audio(finite(samples.mean(1)), rate)
