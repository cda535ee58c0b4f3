"""Trains both demo stages at full length on real speech, and checks the words and voices of the samples."""

import pytest
from helpers import STAGE2, finish, spawn
from judge import NearestClipClassifier

from runner.manifest.resolve import resolve_sampler
from runner.train import tasks


@pytest.mark.long
@pytest.mark.full
def test_trained_on_real_speech_it_says_the_right_word_in_the_right_voice(store, real_speech, tmp_path):
    output = finish(spawn("launch", STAGE2, "--run-id", "real", "--set-all", f"data.uri={real_speech}"), timeout=900)
    run, classifier = store.run("real"), NearestClipClassifier(real_speech)
    assert run.samples.uri in output.splitlines()[-1] and "0.wav" in output.splitlines()[-1]
    assert {"loss/speaker", "loss/adversarial", "loss/critic"} <= run.metrics()[-1].keys()

    words, speakers = (sorted(set(labels)) for labels in zip(*classifier.labels, strict=True))
    assert (len(words), len(speakers)) == (10, 6)
    right_word, right_speaker = [], []
    for seed, speaker in enumerate(speakers * 4):
        sampler = resolve_sampler(run.latest().spec.manifest, [f"speaker={speaker}"]).dump()
        tasks.sample(run.folder.uri, None, sampler | {"prompts": words, "seed": seed}, str(tmp_path))
        predicted = [classifier(tmp_path / f"{number}.wav") for number in range(10)]
        right_word += [word == asked for (word, _), asked in zip(predicted, words, strict=True)]
        right_speaker += [voice == speaker for _, voice in predicted]
    word_score, speaker_score = (sum(right) / len(right) for right in (right_word, right_speaker))
    print(f"Of {len(right_word)} samples: word {word_score:.1%}, speaker {speaker_score:.1%}")
    assert word_score >= 0.85 and speaker_score >= 0.75
