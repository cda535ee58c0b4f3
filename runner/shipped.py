"""Files that belong to the project but lie outside the package."""

from importlib import metadata
from pathlib import Path

from runner.errors import UserError

PACKAGE = Path(__file__).parent


def shipped(path: str) -> str:
    """By its path in a checkout. A wheel has them among its metadata."""
    if (PACKAGE.parent / "docker/Dockerfile").exists():
        return (PACKAGE.parent / path).read_text("utf-8")
    if (text := metadata.distribution("runner").read_text(f"extra_metadata/{path}")) is None:
        raise UserError(f"This installation of runner lacks its {path}. Install it from a wheel or a checkout.")
    return text
