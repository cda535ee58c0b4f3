"""Builds the training, validation and test sets by concatenating recordings of single digits."""

import csv
import itertools
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

TRAINING_ROWS, VALIDATION_ROWS, TEST_ROWS = 10_000, 48, 200
SAMPLE_RATE, GAP_SECONDS = 8000, 0.08
_HELD_OUT_TAKES = 1

Words = tuple[str, ...]
Takes = dict[tuple[str, str], list[NDArray[np.float32]]]


def split_strings(words: Sequence[str], rng: random.Random) -> dict[str, list[Words]]:
    """Return each split's strings of 1 to 4 words. Held-out strings have 2 to 4, and appear in only one split."""
    unused = {length: list(itertools.product(words, repeat=length)) for length in range(1, 5)}
    for strings in unused.values():
        rng.shuffle(strings)

    def held_out(count: int) -> list[Words]:
        # There are only 100 pairs, so they get a tenth of the rows.
        return [unused[2 if number % 10 == 0 else 3 + number % 2].pop() for number in range(count)]

    splits = {"test": held_out(TEST_ROWS), "validation": held_out(VALIDATION_ROWS)}
    return splits | {"train": [rng.choice(unused[1 + number % 4]) for number in range(TRAINING_ROWS)]}


def write_corpus(recordings: Path, out: Path) -> None:
    """Write each split's audio and metadata.csv.

    Each string is spoken by a single speaker. Held-out strings are built from takes that are never used for training.
    """
    takes, rng = _read_takes(recordings), random.Random(0)
    speakers, words = (sorted({key[part] for key in takes}) for part in (0, 1))
    gap = np.zeros(round(GAP_SECONDS * SAMPLE_RATE), np.float32)
    for split, strings in split_strings(words, rng).items():
        split_takes = slice(-_HELD_OUT_TAKES) if split == "train" else slice(-_HELD_OUT_TAKES, None)
        (out / split).mkdir(parents=True)
        with open(out / split / "metadata.csv", "w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["file_name", "text", "speaker"])
            for number, string in enumerate(strings):
                speaker = rng.choice(speakers)
                parts = [part for word in string for part in (gap, rng.choice(takes[speaker, word][split_takes]))]
                soundfile.write(out / split / f"{number}.wav", np.concatenate([*parts, gap]), SAMPLE_RATE, "PCM_16")
                table.writerow([f"{number}.wav", " ".join(string), speaker])


def _read_takes(recordings: Path) -> Takes:
    takes: Takes = defaultdict(list)
    with open(recordings / "metadata.csv", newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            wave, sample_rate = soundfile.read(recordings / row["file_name"], dtype="float32")
            if sample_rate != SAMPLE_RATE:
                raise SystemExit(f"{row['file_name']} has a sample rate of {sample_rate}; expected {SAMPLE_RATE}.")
            takes[row["speaker"], row["text"]].append(0.9 * wave / np.abs(wave).max())
    return takes
