"""Decoding audio, images, video and stored arrays, in the forms that real files have."""

import ctypes
import io
import multiprocessing
import os
import struct
import time
import zipfile
import zlib
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
import safetensors.torch
import soundfile
import soxr
import torch
from helpers import DEMO, INPUTS
from layouts import file_of, saved
from PIL import Image

from runner.errors import Unreadable
from runner.media.arrays import read_array
from runner.media.audio import read_audio
from runner.media.images import read_image
from runner.media.video import read_video, write_video


def test_audio_at_any_rate_and_channel_count():
    wave, rate = soundfile.read(DEMO / "clips/one_bass_0.flac")
    high = soxr.resample(wave, rate, 44100)
    data = saved(soundfile.write, np.stack([1.5 * high, 0.5 * high], 1), 44100, subtype="PCM_24", format="WAV")
    read = read_audio(file_of(data), 10, "").at(rate)
    torch.testing.assert_close(read[: len(wave)], torch.tensor(wave).float()[: len(read)], atol=0.01, rtol=0)


def variants_of(photo):
    gray, exif = photo.convert("L"), Image.Exif()
    exif[0x0112] = 6
    holed, white_corner = photo.convert("RGBA"), photo.copy()
    holed.paste((9, 9, 9, 0), (0, 0, 20, 20))
    white_corner.paste("white", (0, 0, 20, 20))
    palette = Image.new("P", photo.size)
    return {
        "rotated": (saved(photo.rotate(90, expand=True).save, "JPEG", exif=exif, quality=100, subsampling=0), photo),
        "alpha": (saved(holed.save, "PNG"), white_corner),
        "palette": (saved(palette.save, "PNG", transparency=0), Image.new("RGB", photo.size, "white")),
        "gray": (saved(gray.save, "PNG"), gray),
        "16 bits": (saved(Image.fromarray(np.array(gray, np.uint16) * 257).save, "PNG"), gray),
        "cmyk": (saved(photo.convert("CMYK").save, "JPEG", quality=100), photo),
        "webp": (saved(photo.save, "WEBP", lossless=True), photo),
    }


def test_an_image_looks_as_in_a_viewer(real_data):
    for name, (data, expected) in variants_of(Image.open(real_data / "images/cat_0.jpg").crop((0, 0, 96, 64))).items():
        difference = np.array(read_image(file_of(data)), float) - np.array(expected.convert("RGB"))
        assert np.abs(difference).max() <= 4, name


def video_of(milliseconds, *, rotation=0, container="mp4"):
    """Encode a video with these timestamps. Frame n has the gray level 10 n, except for a white top left corner."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream("libx264", rate=10, options={"qp": "1", "bf": "0"}, width=64, height=32)
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, time_shown in enumerate(milliseconds):
            pixels = np.full((32, 64, 3), 10 * number, np.uint8)
            pixels[:8, :8] = 255
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = time_shown, Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def numbers(video):
    return [round(int(frame[1, 16, 16]) / 10) for frame in video.frames]


def test_video_is_upright():
    frames = read_video(file_of(video_of([0, 100], rotation=-90)), 9).frames
    assert frames.shape == (2, 3, 64, 32) and frames[0, :, :6, -6:].min() > 240


@pytest.mark.parametrize("x_axis", [(1, 0), (-1, 0), (0, 1), (0, -1)])
@pytest.mark.parametrize("mirror", [1, -1])
def test_all_of_the_display_matrix_is_honored(x_axis, mirror):
    """By ISO/IEC 14496-12, the matrix maps the pixel (x, y) to (a x + c y, b x + d y)."""
    (a, b), data = x_axis, video_of([0])
    c, d = -b * mirror, a * mirror
    start = data.index(b"tkhd") + 44
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    stored = read_video(file_of(data), 1).frames[0, 0]
    shown = read_video(file_of(data[:start] + matrix + data[start + 36 :]), 1).frames[0, 0]
    y, x = torch.meshgrid(torch.arange(32), torch.arange(64), indexing="ij")
    new_x, new_y = a * x + c * y, b * x + d * y
    assert shown.numel() == stored.numel() and torch.equal(shown[new_y - new_y.min(), new_x - new_x.min()], stored)


def test_a_process_that_is_forked_after_decoding_can_decode():
    av.VideoFrame(640, 480).to_ndarray(format="rgb24")
    read_video(file_of(video_of([0, 100])), 2)
    other = file_of((INPUTS / "video-colour/untagged_720p.mp4").read_bytes())
    (child := multiprocessing.get_context("fork").Process(target=read_video, args=(other, 1))).start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_written_video_is_tagged_and_keeps_its_colors():
    frames = torch.tensor([200, 60, 40], dtype=torch.uint8).view(1, 3, 1, 1).expand(2, 3, 32, 32)
    codec = av.open(io.BytesIO(data := write_video(frames, 8))).streams.video[0].codec_context
    assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
    assert (read_video(file_of(data), 2).frames.int() - frames).abs().max() <= 2


def test_written_video_does_not_depend_on_uninitialized_memory():
    still = torch.randint(256, (3, 32, 32), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    # Only frames with motion expose the dependence.
    frames, written = torch.stack([still.roll((step, step), (1, 2)) for step in range(17)]), set()
    mallopt, m_perturb = ctypes.CDLL(None).mallopt, -6
    try:
        for filler in range(1, 256, 16):
            mallopt(m_perturb, filler)
            written.add(write_video(frames, 8))
    finally:
        mallopt(m_perturb, 0)
    assert len(written) == 1


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_video_is_resampled_to_a_constant_frame_rate(container):
    even = file_of(video_of(range(0, 1000, 100), container=container))
    assert numbers(read_video(even, 99)) == list(range(10)) and numbers(read_video(even, 3)) == [0, 1, 2]
    assert numbers(read_video(even, 99, lambda rate: rate / 2)) == [0, 2, 4, 6, 8]
    uneven = read_video(file_of(video_of([0, 50, 100, 400, 450, 500, 600], container=container)), 7, 10)
    assert numbers(uneven) == [0, 2, 2, 2, 3, 5, 6] and uneven.source_frames == 7


def test_reader_version_1_takes_the_frames_that_a_truncated_video_has(tmp_path):
    whole = av.open(io.BytesIO(video_of(range(0, 2000, 100))))
    with av.open(tmp_path / "a.mp4", "w", options={"movflags": "faststart"}) as output:
        stream = output.add_stream_from_template(whole.streams.video[0])
        for packet in filter(lambda packet: packet.size, whole.demux()):
            packet.stream = stream
            output.mux(packet)
    with av.open(tmp_path / "a.mp4") as moved:
        data = (tmp_path / "a.mp4").read_bytes()[: [*moved.demux()][12].pos + 3]
    assert av.open(io.BytesIO(data)).streams.video[0].frames == 20
    video = read_video(SimpleNamespace(read=lambda: data, reader_version=1), 99)
    assert numbers(video) == list(range(12)) and video.source_frames == 12


def test_real_video_equals_plain_decoding(real_data):
    videos = sorted((real_data / "video").glob("*.mp4"))
    assert videos
    for file in videos:
        plain = np.stack([frame.to_ndarray(format="rgb24") for frame in av.open(file).decode(video=0)])
        assert np.array_equal(read_video(file_of(file.read_bytes()), 999).frames.permute(0, 2, 3, 1), plain)


def test_every_array_format_gives_the_same():
    array = torch.arange(6.0).view(2, 3)
    formats = [saved(np.save, array.half().numpy()), saved(np.savez_compressed, a=array.numpy())]
    formats += [safetensors.torch.save({"a": array}), saved(lambda file: torch.save(array.bfloat16(), file))]
    assert all(torch.equal(read_array(file_of(data)), array) for data in formats)


def huge_png():
    data = bytearray(saved(Image.new("L", (1, 1)).save, "PNG"))
    data[16:24] = struct.pack(">II", 20_000, 20_000)
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    return bytes(data)


def huge_npz():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.npy", b"")
        archive.infolist()[0].file_size = 1 << 40
    return file.getvalue()


class Payload:
    """Aborts the process if it is ever unpickled."""

    def __reduce__(self):
        return os.abort, ()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("read", "data", "message"),
    [
        (read_image, huge_png, "more than 268,435,456 pixels"),
        (read_image, lambda: saved(Image.effect_noise((64, 64), 50).save, "JPEG")[:900], "truncated"),
        (read_image, lambda: b"%!PS-Adobe-3.0 EPSF-3.0\n", "is not an image"),
        (lambda file: read_video(file, 9), lambda: b"ffconcat version 1.0\nfile a.mp4\n", "cannot be decoded"),
        (
            lambda file: read_video(file, 9),
            lambda: video_of([0, 15_000_000], container="matroska"),
            "longer than 4 hours",
        ),
        (read_array, huge_npz, "would unpack"),
        (read_array, lambda: saved(lambda file: torch.save(torch.ones(1).expand(1 << 40), file)), "more than 4 GiB"),
        (read_array, lambda: saved(lambda file: torch.save(Payload(), file)), "plain arrays"),
        (read_array, lambda: saved(np.save, np.array([Payload()])), "plain arrays"),
        (read_array, lambda: saved(np.save, np.array([np.nan])), "not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_or_oversized_files_are_rejected_quickly(read, data, message):
    file, start = file_of(data()), time.process_time()
    with pytest.raises(Unreadable, match=message):
        read(file)
    assert time.process_time() - start < 2
