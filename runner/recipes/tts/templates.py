"""The recipe's entries in `runner new`."""

from __future__ import annotations

import re

from runner.plugin import Column, Template

_PROBE = {
    "text": Column("text"),
    "audio": Column("file_name", "audio", required=False),
    "latents": Column("latents", "array", required=False),
}
_REPLACEMENTS = {
    r"^(?:#.*\n)*\[model\.codec\]\n(?:.+\n)+": """\
# Kyutai's Mimi, under CC BY 4.0: 12.5 latent frames a second. It is downloaded at the first start.
[model.codec]
type = "transformers"
pretrained = "kyutai/mimi"
""",
    r"^(?:#.*\n)*\[model\.speaker\.encoder\]\n(?:.+\n)+": """\
# One embedding for each name in the speaker column. To clone unseen voices use "titanet", which needs that extra.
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


def _for_audio(files: dict[str, str], roles: set[str]) -> dict[str, str]:
    """Give the full-size manifests, which read precomputed latents, a codec if the data has only audio."""
    if not roles - {"text"}:
        print("Note: no audio or latents could be read from --data. The manifests expect precomputed latents.")
    elif "latents" not in roles:
        for pattern, replacement in _REPLACEMENTS.items():
            files = {name: re.sub(pattern, replacement, text, flags=re.MULTILINE) for name, text in files.items()}
    return files


BOTH_STAGES = Template(small="tts_stage2.toml", full="full/tts_stage2.toml", probe=_PROBE, adapt_full=_for_audio)
STAGE_1 = Template(small="tts_stage1.toml", full="full/tts_stage1.toml", probe=_PROBE, adapt_full=_for_audio)
MIMI = Template(small="pretrained/tts_mimi.toml")
