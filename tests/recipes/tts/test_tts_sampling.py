"""Long text, audio prompts and durations."""

import pytest
import soundfile
from helpers import DEMO, SHORT, STAGE1, cli_with_workers, options, train
from hypothesis import given
from hypothesis import strategies as st

from runner.recipes.tts.segments import split_text
from runner.runs.store import Store


def split(text, preferred, limit):
    return split_text(text, lambda part: len(part) <= preferred, lambda part: len(part) <= limit)


def test_sentences_are_packed_and_split_further_only_where_they_must_be():
    text = 'Dr. J. Smith paid 3.50. "Really?" Yes! It was, he said, far too much for one cup.'
    first = ["Dr. J. Smith paid 3.50.", '"Really?" Yes!']
    assert split(text, 99, 99) == [text]
    assert split(text, 23, 99) == [*first, "It was, he said, far too much for one cup."]
    assert split(text, 23, 30) == [first[0], '"Really?" Yes! It was,', "he said,", "far too much for one cup."]
    assert split("far too much for one cup", 12, 20) == ["far too much", "for one cup"]
    assert split("你好。再见。", 3, 3) == ["你好。", "再见。"]


@given(st.text("ab .,!。", min_size=1, max_size=40), st.integers(1, 9), st.integers(0, 9))
def test_no_text_is_lost_and_only_a_single_word_can_be_too_long(text, preferred, extra):
    if text := " ".join(text.split()):
        segments = split(text, preferred, preferred + extra)
        assert "".join(segments).replace(" ", "") == text.replace(" ", "") and all(segments)
        assert all(len(segment) <= preferred + extra or " " not in segment for segment in segments)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run trained on clips of up to 3 s. The slow speaker takes 0.25 s per token, and the quick one 0.125 s."""
    folder = tmp_path_factory.mktemp("data")
    wave, rate = soundfile.read(DEMO / "clips/two_bass_0.flac")
    for speaker, seconds in (("slow", 3), ("quick", 1.5)):
        soundfile.write(folder / f"{speaker}.wav", ([*wave] * 20)[: int(seconds * rate)], rate)
    rows = [f"{speaker}.wav,{letter * 10},{speaker}" for speaker in ("slow", "quick") for letter in "ab"]
    (folder / "metadata.csv").write_text("\n".join(["file_name,text,speaker", *rows]))
    settings = (*SHORT, f"data.uri={folder}", "unset=eval", "data.held_out=0.0", "model.speaker.film_width=8")
    return train(Store(folder / "runs"), STAGE1, *settings), folder


@pytest.fixture
def speak(run, tmp_path):
    def speak(text, *inputs):
        result = cli_with_workers(
            "sample", run[0].folder, "--prompt", text, *options("--input", inputs), "--out", tmp_path
        )
        assert result.code == 0, result.err
        return soundfile.read(tmp_path / "0.wav")[0], result.out

    return speak


def seconds(spoken):
    return pytest.approx(len(spoken[0]) / 8000, abs=0.07)


def test_the_duration_follows_the_speaker_or_the_prompt_and_has_a_minimum(run, speak):
    assert (seconds(speak("c" * 8, "speaker=slow")), seconds(speak("c" * 8, "speaker=quick"))) == (2.5, 1.25)
    assert (seconds(speak("c", "speaker=quick")), seconds(speak("c", "speaker=quick", "min_seconds=0"))) == (1, 0.375)
    prompt = (f"audio={run[1]}/quick.wav", "audio_text=dddd")
    whole, trimmed = speak("c" * 6, *prompt), speak("c" * 6, *prompt, "trim_prompt=true")
    assert (seconds(whole), seconds(trimmed)) == (3.5, 2) and (whole[0][-len(trimmed[0]) :] == trimmed[0]).all()
    assert "3.5 s in one pass, where training had up to 3.0 s" in whole[1]


def test_long_text_is_spoken_sentence_by_sentence(run, speak):
    sentence, voice = "c" * 7 + ".", "speaker=slow"
    one, many = speak(sentence, voice), speak(" ".join([sentence] * 6), voice, "pause=0.5")
    assert len(many[0]) == 6 * len(one[0]) + 5 * 4000 and "6 segments" in many[1]
    assert (many[0][: len(one[0])] == one[0]).all() and (many[0][-len(one[0]) :] != one[0]).any()
    assert seconds(speak(f"{sentence} {sentence}", "seconds=5", "pause=0")) == 5
    prompt = (f"audio={run[1]}/quick.wav", "audio_text=" + "d" * 10, "pause=0")
    assert seconds(speak(f"{sentence} {sentence}", *prompt)) == 1.5 + 2 * 1.25, "the prompt is heard once"
