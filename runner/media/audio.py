"""Reads audio files with libsndfile or FFmpeg, and writes WAV."""

import io
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.errors import Skipped, Unreadable
from runner.media.arrays import finite
from runner.media.files import READER_VERSION, File, reader_version
from runner.media.truncation import PacketCheck, require_complete_audio

MAX_VALUES = 1 << 30
"""The limit on samples times channels: about three hours of stereo at 48 kHz."""
_SAMPLE_RATES = range(1000, 768_001)
_UNKNOWN_LENGTH = 2**63 - 1


@dataclass(frozen=True)
class Audio:
    """A mono waveform with its sample rate."""

    samples: Tensor
    """The waveform, as float32 of shape [time]."""
    rate: int
    """The sample rate in Hz."""

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def at(self, rate: int) -> Tensor:
        """Return the waveform resampled to this sample rate."""
        if rate == self.rate:
            return self.samples
        import soxr

        return torch.from_numpy(soxr.resample(self.samples.numpy(), self.rate, rate))

    def wav(self) -> bytes:
        """Return the bytes of a 16-bit PCM WAV file."""
        import soundfile

        file = io.BytesIO()
        soundfile.write(file, self.samples.clamp(-1, 1).numpy(), self.rate, format="WAV", subtype="PCM_16")
        return file.getvalue()


def read_audio(file: File, max_seconds: float, too_long: str) -> Audio:
    """Decode an audio file and mix it down to mono.

    A clip longer than `max_seconds` raises `Skipped(too_long)`, without being decoded if its header gives the length.
    """
    import soundfile

    data, version = file.read(), reader_version(file)
    try:
        sound_file = soundfile.SoundFile(io.BytesIO(data))
    except soundfile.LibsndfileError as error:
        if version == 1:
            raise _undecodable(error.error_string) from error
        return _read_with_ffmpeg(data, max_seconds, too_long)
    with sound_file:
        # A file that was written to a pipe may state a length of 0, or none.
        if version > 1 and not 0 < sound_file.frames < _UNKNOWN_LENGTH:
            return _read_with_ffmpeg(data, max_seconds, too_long)
        _require_within_limits(sound_file.frames, sound_file.channels, sound_file.samplerate, max_seconds, too_long)
        try:
            samples = sound_file.read(sound_file.frames, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise _undecodable(error.error_string) from error
        if version > 1:
            require_complete_audio(sound_file, data, len(samples))
        return _mono(torch.from_numpy(samples), sound_file.samplerate)


def _read_with_ffmpeg(data: bytes, max_seconds: float, too_long: str) -> Audio:
    """Decode the first audio track of a container that libsndfile cannot read, such as M4A."""
    import av

    from runner.media.containers import open_container

    try:
        with open_container(data, READER_VERSION) as container:
            if not container.streams.audio:
                raise Skipped("no audio track")
            stream, check = container.streams.audio[0], PacketCheck(container, data)
            as_floats, parts, count, rate = av.AudioResampler("fltp"), [], 0, 0
            for packet in container.demux():
                check.add(packet)
                # FFmpeg marks the short last packet of PCM audio as corrupt if the header states no length.
                is_valid = not packet.is_corrupt or stream.codec_context.name.startswith("pcm_")
                frames = packet.decode() if packet.stream is stream and is_valid else ()
                for frame in itertools.chain.from_iterable(map(as_floats.resample, frames)):
                    parts.append(torch.from_numpy(frame.to_ndarray()).T)
                    count, rate = count + frame.samples, frame.sample_rate
                    _require_within_limits(count, parts[-1].shape[1], rate, max_seconds, too_long)
            check.require_whole(stream)
    except (av.FFmpegError, ValueError) as error:
        raise _undecodable(getattr(error, "strerror", None) or str(error)) from error
    return _mono(torch.cat(parts) if parts else torch.zeros(0, 1), rate)


def _require_within_limits(frames: int, channels: int, rate: int, max_seconds: float, too_long: str) -> None:
    if frames > max_seconds * rate:
        raise Skipped(too_long)
    if frames * channels > MAX_VALUES or rate not in _SAMPLE_RATES:
        raise Unreadable(f"has more than {MAX_VALUES:,} values, or a sample rate outside 1 to 768 kHz")


def _undecodable(reason: str) -> Unreadable:
    return Unreadable(f"cannot be decoded as audio ({reason.rstrip('.')})")


def _mono(samples: Tensor, rate: int) -> Audio:
    if not len(samples):
        raise Unreadable("contains no audio samples")
    return Audio(finite(samples.mean(1)), rate)
