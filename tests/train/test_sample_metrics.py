"""Metrics on generated samples: the general hook, with a plugin's metric, and speech scored by the real Whisper."""

import csv
import json
import shutil

import pytest
import torch
from helpers import (
    HUNYUAN_BASE,
    ROOT,
    SHORT,
    STAGE1,
    STAGE2,
    cli,
    few_clips,
    hub_required,
    log_of,
    options,
    results,
    resume,
    scored,
    train,
)
from hypothesis import given
from hypothesis import strategies as st

from runner.errors import Exit, UserError
from runner.hub.revisions import PinnedRevisions
from runner.hub.whisper import word_errors
from runner.media.audio import Audio, read_audio
from runner.recipes.tts.recognition import Whisper
from runner.storage import Location

SIZE, TINY = "eval.metrics.mine.type=size", "openai/whisper-tiny"


def evaluations(run):
    return [{k: v for k, v in r.items() if k.startswith("eval/")} for r in run.metrics() if "eval/loss" in r]


@pytest.fixture
def speech(tmp_path):
    return *SHORT, f"data.uri={few_clips(tmp_path / 'data', 24)}", "data.held_out=0.5", "eval.every=2", SIZE


def test_a_metric_is_logged_chooses_the_best_step_and_changes_no_result(store, speech, tmp_path):
    settings = (*speech, "eval.samples=9", "checkpoint.best=checksum", "checkpoint.keep=1", "sample.seconds=5.0")
    run = train(store, STAGE1, *settings)
    first, last = evaluations(run)
    assert first["eval/checksum"] != last["eval/checksum"] and last["eval/never"] is None
    assert run.best().value == min(first["eval/checksum"], last["eval/checksum"]) and ", bytes " in log_of(run)
    assert last["eval/bytes"] < 2 * 8000 * 2, "the rows decide the duration, not [sample]"
    assert results(run)[0] == results(train(store, STAGE1, *(setting for setting in speech if setting != SIZE)))[0]
    assert evaluations(resume(train(store, STAGE1, *settings, stop_after=2)))[-1] == last

    found = scored(run, "--out", tmp_path / "out")
    assert (found["checksum"], found["samples"]) == (last["eval/checksum"], 9)
    index = json.loads((tmp_path / "out/index.json").read_text())
    assert [entry["bytes"] for entry in index] == [(tmp_path / f"out/{n}.wav").stat().st_size for n in range(9)]
    assert all(entry["caption"] == entry["prompt"] and entry["prompt"] in entry["row"] for entry in index)
    assert "bytes" not in scored(run, "--loss-only")
    assert scored(run, "--set", "sample.steps=3")["checksum"] != found["checksum"]
    assert json.loads(cli("ls", "--json", "--metric", "eval/checksum@sample.steps=3").out)
    assert "no samples" in cli("eval", run.id, "--loss-only", "--out", tmp_path / "none").err


@pytest.mark.full
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_share_the_samples_and_score_each_once(store, speech, strategy):
    still = (*speech, "eval.samples=3", "optimizer.lr=0", "train.steps=1", "train.micro_batch=2")
    two = train(store, STAGE1, *still, "parallel.processes_per_node=2", f"parallel.type={strategy}")
    assert evaluations(two)[0]["eval/checksum"] == evaluations(train(store, STAGE1, *still))[0]["eval/checksum"]


def test_a_video_recipe_takes_a_metric_too(store, tmp_path):
    settings = (*SHORT, "data.take=0.1", "data.held_out=0.3", "eval.samples=2", SIZE)
    assert scored(train(store, HUNYUAN_BASE, *settings), "--out", tmp_path / "out")["bytes"] > 100
    assert (tmp_path / "out/1.mp4").exists()


def test_mistakes_are_named_before_training(store, speech, toy, tmp_path):
    assert "so does eval.metrics." in cli("check", STAGE1, *options("--set", (SIZE, "eval.metrics.b.type=size"))).err
    assert "has no sampler" in cli("check", toy, *options("--set", (SIZE, "data.held_out=0.2"))).err
    stored = ("eval.metrics.a.type=speech", 'model.codec={type="precomputed", dim=5, frame_rate=12.5}')
    assert "needs audio" in cli("check", STAGE1, *options("--set", stored)).err
    for settings, message in {
        ("checkpoint.best=byte",): 'Did you mean "bytes"',
        ("eval.metrics.a.type=speech", f"eval.metrics.a.pretrained={tmp_path}"): "--loss-only",
    }.items():
        status = train(store, STAGE1, *speech, *settings, expect=Exit.BAD_INPUT).status()
        assert message in status["message"] and status["step"] == 0


def test_the_best_checkpoint_is_never_the_worst_or_chosen_by_a_constant():
    def check(*settings):
        return cli("check", ROOT / "manifests/pretrained/tts_mimi.toml", *options("--set", settings))

    assert 'Set it to "highest"' in check("checkpoint.best=speaker_similarity").err
    assert check("checkpoint.best=speaker_similarity", "checkpoint.best_is=highest").code == 0
    assert 'Set it to "lowest"' in check("checkpoint.best_is=highest").err
    assert 'Use "wer"' in check("checkpoint.best=wer_codec").err


@given(st.lists(st.sampled_from("abc"), max_size=5), st.lists(st.sampled_from("abc"), max_size=5))
def test_word_errors_are_the_edit_distance(reference, hypothesis):
    def distance(a, b):
        if not (a and b):
            return len(a) + len(b)
        return min(distance(a[1:], b[1:]) + (a[0] != b[0]), 1 + distance(a[1:], b), 1 + distance(a, b[1:]))

    assert word_errors(reference, hypothesis) == distance(reference, hypothesis)


@pytest.fixture(scope="module")
def whisper():
    with hub_required():
        folder = PinnedRevisions({}).folder(TINY, None, "")
    return lambda language="en": Whisper(folder, language, torch.device("cpu"))


def test_spellings_of_the_same_words_are_normalized_alike(whisper):
    english = whisper().words
    for written in ("One, two, three.", "123", "1-2-3", "1, 2, 3", "1.23", "1 two (three)"):
        assert english(written) == ["1", "2", "3"]
    assert english("zero seven") == english("0 7") and english("One!") == english("1")
    assert english("Mr. Grey's colour") == english("mister gray's color")
    assert whisper("German").words("Schöne Grüße!") == ["schöne", "grüße"] and len(whisper("zh").words("你好。")) == 2
    with pytest.raises(UserError, match='Did you mean "english"'):
        whisper("englsh")


@pytest.fixture
def sentences(real_data, tmp_path):
    """A copy of eight recordings of sentences read aloud."""
    with (real_data / "sentences/metadata.csv").open() as table:
        rows = list(csv.DictReader(table))[:8]
    (folder := tmp_path / "sentences").mkdir()
    for number, row in enumerate(rows):
        shutil.copy(real_data / "sentences" / row["file_name"], folder / f"{number}.ogg")
        (folder / f"{number}.txt").write_text(row["text"])
    return folder


@pytest.mark.full
def test_whisper_understands_the_recording_and_its_round_trip_but_not_an_untrained_model(store, sentences, whisper):
    wideband = (
        "model.codec.sample_rate=16000",
        "model.codec.window=512",
        "model.codec.bands=64",
        "model.codec.stack=4",
    )
    run = train(
        store,
        STAGE2,
        "model.speaker.encoder.per_speaker=false",
        set_all=(*SHORT, *wideband, f"data.uri={sentences}", "unset=eval", "data.held_out=0.0"),
    )
    found = scored(
        run, "--data", sentences, *options("--set", ("eval.samples=3", f"eval.metrics.speech.pretrained={TINY}"))
    )
    assert found["wer_real"] < 0.3 and found["wer_codec"] < 0.4 and found["wer"] > 0.9
    assert found["speaker_similarity"] < found["speaker_similarity_codec"] <= 1


@pytest.mark.full
def test_speech_past_whispers_window_is_transcribed_to_its_end(sentences, whisper):
    first, last = (read_audio(Location.of(sentences / f"{number}.ogg"), 30, "") for number in (2, 4))
    repeats = [last.samples, *[first.samples] * (1 + int(30 / first.seconds)), last.samples]
    recognizer = whisper()
    alone, long = map(recognizer.words, recognizer.transcribe([last, Audio(torch.cat(repeats), last.rate)]))
    assert len(alone) > 3 and word_errors(alone, long[-len(alone) :]) <= 2


@pytest.mark.exhaustive
def test_the_mimi_manifest_trains_and_is_scored(store, tmp_path):
    data = f"data.uri={few_clips(tmp_path / 'data', 8)}"
    run = train(store, ROOT / "manifests/pretrained/tts_mimi.toml", *SHORT, data, "data.held_out=0.25")
    assert scored(run)["wer"] == evaluations(run)[-1]["eval/wer"] == run.best().value
