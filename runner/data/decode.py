"""Audio files and stored arrays as tensors."""

import io
import pickle
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from runner.data.interfaces import Skipped, Unreadable
from runner.storage import Location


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


def read_audio(file: Location, max_seconds: float, too_long: str) -> Audio:
    """A clip that its header shows to be too long is skipped, for that reason, without being decoded."""
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(file.read())) as sound:
            if sound.frames > max_seconds * sound.samplerate:
                raise Skipped(too_long)
            samples, rate = torch.from_numpy(sound.read(dtype="float32", always_2d=True)), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise Unreadable(f"cannot be decoded as audio ({error.error_string.rstrip('.')})") from error
    except FileNotFoundError as error:
        raise Unreadable("does not exist") from error
    if not len(samples):
        raise Unreadable("holds no sound")
    return Audio(_finite(samples.mean(1)), rate)


def read_array(file: Location) -> Tensor:
    """The one array in a .npy, .safetensors or .pt file, as float32. No code in the file is run."""
    data, suffix = file.read(), file.name.rpartition(".")[2].lower()
    try:
        if suffix == "npy":
            array = torch.from_numpy(np.load(io.BytesIO(data), allow_pickle=False).astype(np.float32))
        elif suffix == "safetensors":
            (array,) = safetensors.torch.load(data).values()
        elif suffix == "pt":
            array = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        else:
            raise Unreadable("is no .npy, .safetensors or .pt file")
    except (ValueError, RuntimeError, EOFError, pickle.UnpicklingError, safetensors.SafetensorError) as error:
        raise Unreadable(f"does not hold exactly one plain array ({str(error).splitlines()[0][:100]})") from error
    if not isinstance(array, Tensor):
        raise Unreadable(f"holds a {type(array).__name__}, not one array")
    return _finite(array.detach().float())


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise Unreadable("holds values that are not finite")
    return values
