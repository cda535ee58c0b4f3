"""A file that is shorter than its header states is reported, in every format that states a length."""

import io

import av
import numpy as np
import pytest
import soundfile
from layouts import file_of
from PIL import Image

from runner.errors import Unreadable
from runner.media.audio import read_audio
from runner.media.video import read_video

RATE = 16000
WAVE = np.random.default_rng(0).uniform(-0.5, 0.5, 2 * RATE).astype(np.float32)
FRAMES = np.random.default_rng(0).integers(0, 255, (50, 48, 64, 3), np.uint8)


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def encoded(file, container, audio=None, video=None):
    """Encode two seconds of audio, video or both with FFmpeg, and return the bytes."""
    options = {"movflags": "faststart"} if container in ("mp4", "mov") else {}
    with av.open(file, "w", format=container, options=options) as output:
        video_stream = video and output.add_stream(video, 25, width=64, height=48, pix_fmt="yuv420p")
        rate = 48000 if audio == "libopus" else RATE
        if audio_stream := audio and output.add_stream(audio, rate, layout="mono", bit_rate=32000):
            frame = av.AudioFrame.from_ndarray(WAVE[None], "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            output.mux([*audio_stream.encode(frame), *audio_stream.encode()])
        for pixels in FRAMES if video_stream else ():
            output.mux(video_stream.encode(av.VideoFrame.from_ndarray(pixels)))
        output.mux(video_stream.encode() if video_stream else [])
    return file.getvalue() if isinstance(file, io.BytesIO) else file.read_bytes()


def assert_truncation_is_reported(read, data):
    for fraction in (0.5, 0.85):
        with pytest.raises(Unreadable):
            read(file_of(data[: int(fraction * len(data))]))


def audio_seconds(file):
    return read_audio(file, 9, "").seconds


@pytest.mark.parametrize(
    "kind",
    [
        *("WAV", "WAVEX", "W64", "RF64", "AIFF", "AU", "CAF", "FLAC", "MP3", "OGG", "NIST", "VOC"),
        *("SVX", "MAT4", "MAT5", "AVR", "MPC2K", "SDS", "HTK"),
    ],
)
def test_truncated_libsndfile_audio_is_reported(kind):
    soundfile.write(file := io.BytesIO(), WAVE, RATE, format=kind)
    assert audio_seconds(file_of(file.getvalue())) == pytest.approx(2, abs=0.01)
    assert_truncation_is_reported(audio_seconds, file.getvalue())


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *(("mp4", "aac"), ("mp4", "alac"), ("matroska", "flac"), ("webm", "libopus"), ("ogg", "libopus")),
        *(("asf", "wmav2"), ("wv", "wavpack"), ("tta", "tta"), ("mp3", "libmp3lame"), ("flv", "aac")),
    ],
)
def test_truncated_ffmpeg_audio_is_reported(tmp_path, container, codec):
    data = encoded(tmp_path / "file", container, audio=codec)
    assert audio_seconds(file_of(data)) == pytest.approx(2, abs=0.15)
    assert_truncation_is_reported(audio_seconds, data)


@pytest.mark.parametrize(
    ("container", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("au", "pcm_s16be"), ("mp3", "libmp3lame")]
)
def test_audio_that_was_written_to_a_pipe_states_no_length_and_loads(container, codec):
    assert audio_seconds(file_of(encoded(Pipe(), container, audio=codec))) == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("size", [0, 0x7FFF_FFFF, 0xFFFF_FFFF])
def test_a_wav_with_an_unset_length_loads(size):
    soundfile.write(file := io.BytesIO(), WAVE, RATE, format="WAV")
    data = bytearray(file.getvalue())
    data[4:8] = data[40:44] = size.to_bytes(4, "little")
    assert audio_seconds(file_of(bytes(data))) == 2


def video_frames(file):
    return len(read_video(file, 99).frames)


@pytest.mark.parametrize(
    ("container", "video", "audio"),
    [
        *(("mp4", "libx264", None), ("mov", "mpeg4", "aac"), ("matroska", "libx264", "aac"), ("ivf", "libvpx", None)),
        *(("webm", "libvpx", "libopus"), ("avi", "mpeg4", None), ("flv", "flv", "aac"), ("asf", "wmv2", "wmav2")),
    ],
)
def test_truncated_video_is_reported(tmp_path, container, video, audio):
    data = encoded(tmp_path / "file", container, audio, video)
    assert video_frames(file_of(data)) == 50
    assert_truncation_is_reported(video_frames, data)
    # The frames that training uses are intact, but the file is still reported.
    with pytest.raises(Unreadable, match="is truncated"):
        read_video(file_of(data[: len(data) * 3 // 4]), 5)


@pytest.mark.parametrize("container", ["matroska", "mpegts", "flv", "avi"])
def test_video_that_was_written_to_a_pipe_loads(container):
    assert video_frames(file_of(encoded(Pipe(), container, video="libx264"))) == 50


@pytest.mark.parametrize("kind", ["WEBP", "PNG", "AVIF"])
def test_a_truncated_animation_is_reported(kind):
    first, *others = map(Image.fromarray, FRAMES[:8])
    first.save(file := io.BytesIO(), kind, save_all=True, append_images=others, duration=40)
    assert video_frames(file_of(file.getvalue())) == 8
    assert_truncation_is_reported(video_frames, file.getvalue())
