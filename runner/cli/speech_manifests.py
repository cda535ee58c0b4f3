"""Adapts the full-size speech manifests, which read precomputed latents, to data that has only audio."""

from __future__ import annotations

import re

from runner.data.sources.reading import readings
from runner.errors import UserError
from runner.plugin import Column, DataSource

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
    r"^workers = 4\n": "held_out = 0.01\nworkers = 4\n",
    r"^\[log\]\n": """\
[eval]
every = 5000

[eval.metrics.speech]
type = "speech"
pretrained = "openai/whisper-small"
language = "en"  # set this

[sample]
every = 5000

[log]
""",
}


def for_data(files: dict[str, str], uri: str) -> dict[str, str]:
    """The manifests' texts, changed if the data's first row has audio and no latents."""
    try:
        roles = _roles_of_first_row(uri)
    except (UserError, OSError):
        roles = set()
    if not roles:
        print(f"Note: no audio or latents could be read from {uri}. The manifests expect precomputed latents.")
    elif "latents" not in roles:
        for pattern, replacement in _REPLACEMENTS.items():
            files = {name: re.sub(pattern, replacement, text, flags=re.MULTILINE) for name, text in files.items()}
    return files


def _roles_of_first_row(uri: str) -> set[str]:
    columns = {
        "text": Column("text"),
        "audio": Column("file_name", "audio", required=False),
        "latents": Column("latents", "array", required=False),
    }
    source = readings(DataSource.of(uri=uri), columns)[0]
    records = (r for part in source.parts[:1] for r in part.read(part.file, source.roles.wanted) if not r.ignored)
    return next(map(source.roles.present_in, records), set()) - {"text"}
