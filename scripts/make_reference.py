"""Writes docs/reference.md from the specs: python scripts/make_reference.py."""

from pathlib import Path

from runner.manifest.reference import markdown

HEAD = """# Manifest reference

Every key, written from the specs by `scripts/make_reference.py`. [Manifests](manifests.md) tells how files merge.
The last column says how a key may [change on resume](checkpoints.md#changes-on-resume): **O**perational, **T**rajectory
or **S**tructural. "Step" always means optimiser step.
"""

if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/reference.md").write_text(f"{HEAD}\n{markdown()}\n", "utf-8")
