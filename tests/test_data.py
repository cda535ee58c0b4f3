import os
import shutil
import unicodedata

import numpy as np
import pytest
import soundfile
import soxr
import torch
from helpers import DEMO, SHORT, STAGE1, STAGE2, cli, few_clips, log_of, results, train

from runner.data import features
from runner.data.decode import read_audio
from runner.data.index import index_folder
from runner.errors import Exit, UserError
from runner.manifest.kinds import Column
from runner.storage import Location

COLUMNS = {
    "audio": Column("file_name", is_file=True),
    "text": Column("text"),
    "speaker": Column("speaker", required=False),
}
CLEAN = 'file_name,text,speaker\nclips/a [1].wav,007,NA\nclips/é.wav,"one, two",b\n'
ROWS = [
    {"audio": "clips/a [1].wav", "text": "007", "speaker": "NA"},
    {"audio": "clips/é.wav", "text": "one, two", "speaker": "b"},
]


@pytest.fixture
def index(tmp_path):
    (tmp_path / "clips").mkdir()
    for row in ROWS:
        (tmp_path / row["audio"]).write_bytes(b"sound")

    def of(table):
        (tmp_path / "metadata.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
        return index_folder(str(tmp_path), COLUMNS)

    return of


@pytest.mark.parametrize(
    "table",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        "file_name;text;speaker\nclips\\a [1].wav;007;NA\n.\\clips\\é.wav;one, two;b\n",
        "file_name\ttext\tspeaker\nclips/a [1].wav\t007\tNA\nclips/é.wav\tone, two\tb\n",
        'Take, 2\n\n File Name , TEXT ,Speaker,\n,,,\nclips/a [1].wav , 007,NA,\n\nclips/é.wav, "one, two",b\n,,\n',
        'speaker,notes,text,file_name\nNA,,007,clips/a [1].wav\nb,x,"one, two",clips/é.wav\n',
        unicodedata.normalize("NFD", CLEAN),
    ],
)
def test_a_table_as_people_save_it(index, table):
    assert index(table).rows == ROWS


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN.encode("cp1252"), "line 3, is not UTF-8"),
        (CLEAN.replace('"', ""), "line 3 has more cells"),
        (CLEAN.replace('two"', "two"), "line 3"),
        (CLEAN.replace("007", ""), 'line 2 has no "text"'),
        (CLEAN.replace("file_name", "filename"), 'Did you mean "filename"'),
        (CLEAN.replace("speaker", "text"), '"text" twice'),
        (CLEAN.replace("clips/", "lost/"), "line 3: lost/é.wav does not exist"),
        (CLEAN.replace("clips/", "clips/../../"), "outside the folder"),
        ("file_name,text\n", "no rows"),
        (CLEAN.replace("007", "007\0"), "line 2 holds control characters"),
        ("", "is empty"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(index, table, message):
    with pytest.raises(UserError, match=message):
        index(table)


def test_the_fingerprint_follows_contents_and_not_places_or_times(index, tmp_path, tmp_path_factory):
    cache, copy = Location.of(tmp_path_factory.mktemp("cache")), tmp_path_factory.mktemp("copy")
    first = index(CLEAN).fingerprint(cache)
    shutil.copytree(tmp_path, copy, dirs_exist_ok=True, copy_function=shutil.copy)
    assert (
        index_folder(str(copy), COLUMNS).fingerprint(cache)
        == index(CLEAN.replace("\n", "\r\n")).fingerprint(cache)
        == first
    )
    assert index(CLEAN.replace("007", "008")).fingerprint(cache) != first

    clip = tmp_path / ROWS[0]["audio"]
    before = clip.stat()
    clip.write_bytes(b"noise")
    os.utime(clip, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert index(CLEAN).fingerprint(cache) != first


def test_missing_data_starts_nothing(store, tmp_path):
    result = cli("launch", STAGE2, "--set-all", f"data.uri={tmp_path}")
    assert result.code == 2 and "metadata.csv does not exist" in result.err and not store.folder.exists()


def test_audio_at_any_rate_and_channel_count(tmp_path):
    wave, rate = soundfile.read(DEMO / "clips/one_bass_0.flac")
    high = soxr.resample(wave, rate, 44100)
    soundfile.write(tmp_path / "a.wav", np.stack([1.5 * high, 0.5 * high], 1), 44100, subtype="PCM_24")
    read = read_audio(Location.of(tmp_path / "a.wav"), 10, "").at(rate)
    torch.testing.assert_close(read[: len(wave)], torch.tensor(wave).float()[: len(read)], atol=0.01, rtol=0)


def test_bad_and_long_clips_are_reported_and_never_vanish(store, tmp_path):
    clips = sorted((few_clips(tmp_path / "data") / "clips").iterdir())
    clips[0].write_bytes(b"not audio")
    clips[1].write_bytes(b"")
    soundfile.write(clips[2], np.zeros(8000 * 60), 8000)
    settings = (*SHORT, f"data.uri={tmp_path / 'data'}")

    message = train(store, STAGE1, *settings, expect=Exit.BAD_INPUT).status()["message"]
    assert clips[0].name in message and clips[1].name in message and "data.max_unreadable" in message
    result = cli("check", STAGE1, "--data", "--set", settings[-1])
    assert result.code == 2 and clips[0].name in result.err and clips[1].name in result.err

    log = log_of(
        train(store, STAGE2, "model.speaker.encoder.min_seconds=0.4", set_all=[*settings, "data.max_unreadable=2"])
    )
    assert "8 rows for training, 1 held out" in log and "Skipped 1 rows: longer than model.max_frames" in log
    assert "Left out 2 unreadable rows" in log and "rows have no speaker vector" in log


def test_the_cache_is_reused_and_a_damaged_or_missing_part_is_rebuilt(store, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "SHARD_ROWS", 4)
    settings = (*SHORT, f"data.uri={few_clips(tmp_path / 'data')}")
    first = train(store, STAGE1, *settings)
    assert log_of(first).count("Encoded") == 3 and "Encoded" not in log_of(train(store, STAGE1, *settings))

    one, _, three = sorted((tmp_path / "runs/.cache/features").glob("*/*"))
    one.unlink()
    data = bytearray(three.read_bytes())
    data[len(data) // 2] ^= 1
    three.write_bytes(data)
    again = train(store, STAGE1, *settings)
    assert log_of(again).count("Encoded") == 2 and results(again) == results(first)
    assert "Encoded" in log_of(train(store, STAGE1, *settings, "model.codec.bands=16"))


def test_columns_can_be_renamed(store, tmp_path):
    table = few_clips(tmp_path / "data") / "metadata.csv"
    settings = (*SHORT, f"data.uri={table}")
    usual = train(store, STAGE1, *settings)
    table.write_text(table.read_text().replace("file_name,text", "Path,Sentence"))
    assert results(train(store, STAGE1, *settings, 'data.columns={audio="path", text="sentence"}')) == results(usual)


def test_speakers_that_differ_only_in_spelling_are_pointed_out(store, tmp_path):
    table = few_clips(tmp_path / "data") / "metadata.csv"
    table.write_text(table.read_text().replace(",bass", ",Bass.", 1))
    assert 'look alike: "Bass.", "bass"' in log_of(train(store, STAGE2, set_all=[*SHORT, f"data.uri={table}"]))
