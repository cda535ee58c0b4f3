"""Classifies a clip's word and speaker by its nearest real clip. It shares no code with the recipe's codec."""

import csv

import numpy as np
import soundfile

SAMPLE_RATE, WINDOW, HOP, BANDS, COEFFICIENTS, FRAMES = 8000, 256, 128, 32, 13, 12


def mfcc_features(path):
    """Return the clip's mel-frequency cepstral coefficients, resampled to a fixed number of frames and flattened."""
    wave, sample_rate = soundfile.read(path)
    assert sample_rate == SAMPLE_RATE
    wave = np.pad(0.9 * wave / np.abs(wave).max(), WINDOW // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(wave, WINDOW)[::HOP] * np.hanning(WINDOW + 1)[:-1]
    corners = 700 * (10 ** (np.linspace(0, 2595 * np.log10(1 + SAMPLE_RATE / 2 / 700), BANDS + 2) / 2595) - 1)
    hertz = np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE)
    filters = np.stack([np.interp(hertz, corners[band : band + 3], [0, 1, 0]) for band in range(BANDS)])
    log_mel = np.log(np.maximum(np.abs(np.fft.rfft(frames)) @ filters.T, 1e-3))
    dct = np.cos(np.pi / BANDS * (np.arange(BANDS) + 0.5) * np.arange(COEFFICIENTS)[:, None])
    times = np.linspace(0, len(log_mel) - 1, FRAMES)
    return np.concatenate([np.interp(times, np.arange(len(log_mel)), row) for row in dct @ log_mel.T])


class NearestClipClassifier:
    """A nearest-neighbor classifier over the standardized MFCCs of the clips in a folder with a metadata.csv."""

    def __init__(self, folder):
        with (folder / "metadata.csv").open() as table:
            rows = list(csv.DictReader(table))
        self.labels = [(row["text"], row["speaker"]) for row in rows]
        features = np.stack([mfcc_features(folder / row["file_name"]) for row in rows])
        self.mean, self.std = features.mean(0), features.std(0)
        self.features = (features - self.mean) / self.std

    def __call__(self, path):
        """Return the (word, speaker) of the nearest clip."""
        distances = np.square(self.features - (mfcc_features(path) - self.mean) / self.std).sum(1)
        return self.labels[distances.argmin()]
