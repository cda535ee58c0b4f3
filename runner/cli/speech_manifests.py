"""Adapts the full-size speech manifests, which read precomputed latents, to data that has only audio."""

from __future__ import annotations

import contextlib
import itertools
import re

from runner.data.sources.reading import readings
from runner.data.sources.roles import Tally
from runner.errors import UserError
from runner.manifest.kinds import Column
from runner.manifest.sources import SourceSpec

_REPLACEMENTS = {
    r"^# The published latents.*\n\[model\.codec\]\n(?:.+\n)+": """\
# Kyutai's Mimi, under CC BY 4.0: 12.5 latent frames a second. It is downloaded at the first start.
[model.codec]
type = "transformers"
pretrained = "kyutai/mimi"
""",
    r"^\[model\.speaker\.encoder\]\n(?:.+\n)+": """\
# One vector for each name in the speaker column. To clone unseen voices use "titanet", which needs that extra.
[model.speaker.encoder]
type = "mel_statistics"
""",
    r"^\[log\]\n": "[sample]\nevery = 5000\n\n[log]\n",
}


def for_audio(files: dict[str, str]) -> dict[str, str]:
    for pattern, replacement in _REPLACEMENTS.items():
        files = {name: re.sub(pattern, replacement, text, flags=re.MULTILINE) for name, text in files.items()}
    return files


def is_audio_only(uri: str) -> bool:
    """Whether the data's first record has audio and no latents. Mistakes in the data are left to `runner check`."""
    columns = {"audio": Column("file_name", "audio"), "latents": Column("latents", "array", required=False)}
    with contextlib.suppress(UserError):
        source, tally = readings(SourceSpec.of(uri=uri), columns)[0], Tally()
        rows = itertools.chain.from_iterable(source.roles.rows(part, tally) for part in source.parts[:1])
        return any("latents" not in cells for _, cells in itertools.islice(rows, 1))
    return False
