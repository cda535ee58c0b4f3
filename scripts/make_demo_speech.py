"""Synthesize the speech in runner/demo/speech with espeak-ng. Usage: python scripts/make_demo_speech.py"""

import csv
import io
import random
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

FOLDER = Path(__file__).parents[1] / "runner" / "demo" / "speech"
SAMPLE_RATE = 8000
TAKES = 6
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# Maps each speaker name to an espeak-ng voice and its base pitch (0 to 99).
VOICES = {
    "bass": ("en-us+m1", 15),
    "baritone": ("en-gb+m3", 40),
    "tenor": ("en-us+m7", 65),
    "alto": ("en-gb+f1", 40),
    "mezzo": ("en-us+f2", 55),
    "soprano": ("en-gb+f4", 80),
}


def speak(word: str, voice: str, pitch: int, words_per_minute: int) -> NDArray[np.float64]:
    """Return the waveform of a spoken word, peak-normalized and with the surrounding silence trimmed."""
    command = ["espeak-ng", "--stdout", "-z", "-v", voice, "-p", str(pitch), "-s", str(words_per_minute), word]
    wave, rate = soundfile.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    wave = soxr.resample(wave, rate, SAMPLE_RATE)
    loud = np.flatnonzero(np.abs(wave) > 0.02 * np.abs(wave).max())
    return wave[loud[0] : loud[-1] + 1] / np.abs(wave).max()


def main() -> None:
    (FOLDER / "clips").mkdir(parents=True, exist_ok=True)
    rng, noise_rng = random.Random(0), np.random.default_rng(0)
    rows = [("file_name", "text", "speaker")]
    for word in WORDS:
        for name, (voice, pitch) in VOICES.items():
            for take in range(TAKES):
                wave = speak(word, voice, pitch + rng.randint(-8, 8), rng.randint(145, 190))
                wave = np.pad(wave * rng.uniform(0.15, 0.3), (rng.randint(40, 200), rng.randint(40, 200)))
                # Add a noise floor, as in real recordings. Digital silence would dominate the log spectrum.
                wave += noise_rng.normal(0, 1e-4, len(wave))
                file = f"clips/{word}_{name}_{take}.flac"
                soundfile.write(FOLDER / file, wave, SAMPLE_RATE, subtype="PCM_16")
                rows.append((file, word, name))
    with (FOLDER / "metadata.csv").open("w", newline="") as table:
        csv.writer(table, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
