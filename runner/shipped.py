"""Access to project files that are outside the Python package, such as the Dockerfile."""

from importlib import metadata
from pathlib import Path

from runner.errors import UserError

PACKAGE = Path(__file__).parent


def shipped(path: str) -> str:
    """Return the text of a project file, given its path in a checkout. In a wheel it is read from the metadata."""
    if (PACKAGE.parent / "docker/Dockerfile").exists():
        return (PACKAGE.parent / path).read_text("utf-8")
    if (text := metadata.distribution("runner").read_text(f"extra_metadata/{path}")) is None:
        raise UserError(f"This installation of runner lacks its {path}. Install it from a wheel or a checkout.")
    return text
