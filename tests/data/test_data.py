"""Tables as users save them, and what a run reports about its data."""

import os
import shutil
import unicodedata

import numpy as np
import pytest
import soundfile
from helpers import SHORT, STAGE1, STAGE2, cli, few_clips, log_of, results, train
from layouts import indexed, shown

from runner.errors import Exit, UserError
from runner.plugin import Column

COLUMNS = {"audio": Column("file_name", "audio"), "text": Column("text"), "speaker": Column("speaker", required=False)}
CLEAN = 'file_name,text,speaker\nclips/a [1].wav,007,NA\nclips/é.wav,"one, two",b\n'
ROWS = [
    {"audio": "clips/a [1].wav", "text": "007", "speaker": "NA"},
    {"audio": "clips/é.wav", "text": "one, two", "speaker": "b"},
]


@pytest.fixture
def index(tmp_path, cache):
    (tmp_path / "clips").mkdir()
    for row in ROWS:
        (tmp_path / row["audio"]).write_bytes(b"audio")

    def of(table):
        (tmp_path / "metadata.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
        return indexed(tmp_path, COLUMNS, cache)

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
        CLEAN.replace("one, ", "one,\xa0"),
    ],
)
def test_a_table_as_people_save_it(index, table):
    assert shown(index(table)) == ROWS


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
        (CLEAN.replace("clips/", "clips/../../"), "is outside"),
        ("file_name,text\n", "no rows"),
        (CLEAN.replace("007", "007\0"), "line 2 holds control characters"),
        (CLEAN.replace("007", "7" * 100_001), "more than 100,000 characters"),
        (CLEAN.encode("utf-16"), "line 1, is not UTF-8"),
        ("", "is empty"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_table_that_cannot_be_used_says_why(index, table, message):
    with pytest.raises(UserError, match=message):
        index(table)


def test_the_fingerprint_follows_contents_and_not_paths_or_timestamps(index, cache, tmp_path, tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy")
    first = index(CLEAN)[0].fingerprint
    shutil.copytree(tmp_path, copy, dirs_exist_ok=True, copy_function=shutil.copy)
    assert indexed(copy, COLUMNS, cache)[0].fingerprint == index(CLEAN.replace("\n", "\r\n"))[0].fingerprint == first
    assert index(CLEAN.replace("007", "008"))[0].fingerprint != first

    clip = tmp_path / ROWS[0]["audio"]
    before = clip.stat()
    clip.write_bytes(b"noise")
    os.utime(clip, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert index(CLEAN)[0].fingerprint != first


def test_missing_data_starts_nothing(store, tmp_path):
    result = cli("launch", STAGE2, "--set-all", f"data.uri={tmp_path}")
    assert result.code == 2 and "needs a metadata.csv" in result.err and not store.folder.exists()


def test_bad_and_long_clips_are_reported_and_never_vanish(store, tmp_path):
    clips = sorted((few_clips(tmp_path / "data") / "clips").iterdir())
    clips[0].write_bytes(b"not audio")
    clips[1].write_bytes(b"")
    soundfile.write(clips[2], np.zeros(8000 * 60), 8000)
    data = f"data.uri={tmp_path / 'data'}"
    settings = (*SHORT, data)

    message = train(store, STAGE1, *settings, expect=Exit.BAD_INPUT).status()["message"]
    assert clips[0].name in message and clips[1].name in message and "data.max_unreadable" in message
    clips[3].rename(tmp_path / "away")
    result = cli("check", STAGE1, "--data", "--set", data, "--set", "data.buckets.lengths=[14]")
    assert result.code == 2 and all(clips[number].name in result.err for number in (0, 1, 3))
    assert all(words in result.err for words in ("Durations: 0.", "in the files", "Bucket length over 14", "Skipped 1"))
    (tmp_path / "away").rename(clips[3])

    log = log_of(
        train(store, STAGE2, "model.speaker.encoder.min_seconds=0.4", set_all=[*settings, "data.max_unreadable=2"])
    )
    assert "8 rows for training, 1 held out" in log and "Skipped 1 row: longer than model.max_frames" in log
    assert "Left out 2 unreadable rows" in log and "rows have no speaker embedding" in log


def test_columns_can_be_renamed(store, tmp_path):
    table = few_clips(tmp_path / "data") / "metadata.csv"
    settings = (*SHORT, f"data.uri={table}")
    usual = train(store, STAGE1, *settings)
    table.write_text(table.read_text().replace("file_name,text", "Path,Sentence"))
    assert results(train(store, STAGE1, *settings, 'data.columns={audio="path", text="sentence"}')) == results(usual)


def test_one_speaker_needs_no_column_but_a_column_needs_every_cell(store, tmp_path):
    table = few_clips(tmp_path / "data") / "metadata.csv"
    header, first, *rows = table.read_text().splitlines()
    table.write_text("\n".join([header, first.rpartition(",")[0], *rows]))
    settings = [*SHORT, f"data.uri={table}", "unset=init"]
    with pytest.raises(UserError, match='line 2 has no "speaker"'):
        train(store, STAGE2, *settings)
    table.write_text("\n".join(line.rpartition(",")[0] for line in (header, first, *rows)))
    run = train(store, STAGE2, *settings)
    assert "names no speakers for all rows" in log_of(run) and (run.samples / "step-00000003/0.wav").exists()
    with pytest.raises(UserError, match='no column "voice"'):
        train(store, STAGE2, *settings, "data.columns.speaker=voice")


def test_speakers_that_differ_only_in_spelling_are_pointed_out(store, tmp_path):
    table = few_clips(tmp_path / "data") / "metadata.csv"
    table.write_text(table.read_text().replace(",bass", ",Bass.", 1))
    assert 'look alike: "Bass.", "bass"' in log_of(train(store, STAGE2, set_all=[*SHORT, f"data.uri={table}"]))
