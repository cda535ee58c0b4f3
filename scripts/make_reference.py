"""Writes docs/reference.md from the config classes: python scripts/make_reference.py."""

from pathlib import Path

from runner.manifest.reference import markdown

HEAD = """# Manifest reference

Every manifest key, generated from the config classes by `scripts/make_reference.py`.
[Manifests](manifests.md) explains how files are merged.
The last column says how a key may [change on resume](checkpoints.md#changes-on-resume): **O**perational, **T**rajectory
or **S**tructural. "Step" always means optimizer step.
"""

if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/reference.md").write_text(f"{HEAD}\n{markdown()}\n", "utf-8")
