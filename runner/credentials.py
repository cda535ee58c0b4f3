"""Keeps credentials in URLs out of everything that is stored or printed.

Each credential is replaced by a placeholder, which is the name of an environment variable, as in
`https://RUNNER_SECRET_1A2B3C4D@host/data`. The name is a hash of the rest of the URL, so renewing a token does not
count as a changed setting.
"""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from typing import Any

PLACEHOLDER = re.compile(r"RUNNER_SECRET_[0-9A-F]{8}")
_URL = re.compile(r"""[A-Za-z][\w+.-]{0,30}://[^\s"<>]+""")
# Outside HTTP, a user part without a password is a name, not a secret: abfs://container@account, ssh://git@host.
_USER = re.compile(r"^(?P<before>(?:\w+\+)?https?://|[\w+.-]+://(?=[^/?#@]*:))(?P<value>[^/?#]+)(?=@)", re.IGNORECASE)
_PARAMETER = re.compile(
    r"(?P<before>[?&;](?=[\w.-]*?(?:token|key|sig|secret|pass|pwd|auth|cred|sas|jwt|session|code=))[\w.-]{1,80}=)"
    r"(?P<value>[^&;#]+)",
    re.IGNORECASE,
)


def split(value: Any) -> tuple[Any, dict[str, str]]:
    """Replace the URL credentials in text or JSON data with placeholders.

    Return the redacted value, and a mapping from each placeholder to its credential.
    """
    found: dict[str, str] = {}

    def in_url(url: re.Match[str]) -> str:
        public = _PARAMETER.sub(r"\g<before>", _USER.sub(r"\g<before>", url[0])).rstrip("/")

        def placeholder(part: re.Match[str]) -> str:
            if PLACEHOLDER.match(part["value"]):
                return part[0]
            tag = hashlib.sha256(f"{public} {part['before']}".encode(errors="replace")).hexdigest()[:8].upper()
            found[name := f"RUNNER_SECRET_{tag}"] = part["value"]
            return part["before"] + name

        return _PARAMETER.sub(placeholder, _USER.sub(placeholder, url[0]))

    return _map_text(value, lambda text: _URL.sub(in_url, text) if "://" in text else text), found


def redact(value: Any) -> Any:
    """Return text or JSON data with its URL credentials replaced by placeholders."""
    return split(value)[0]


def conceal(url: str) -> str:
    """Redact a URL, and export its credentials to the environment, where `reveal` finds them in this process and its
    children.
    """
    url, found = split(url)
    os.environ.update(found)
    return url


def reveal(value: Any) -> Any:
    """Return text or JSON data with the placeholders replaced by their credentials, where the environment has them."""

    def filled(name: re.Match[str]) -> str:
        return os.environ.get(name[0], name[0])

    return _map_text(value, lambda text: PLACEHOLDER.sub(filled, text) if "://" in text else text)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string in nested lists and dict values."""
    if isinstance(value, dict):
        return {key: _map_text(entry, change) for key, entry in value.items()}
    if isinstance(value, list):
        return [_map_text(entry, change) for entry in value]
    return change(value) if isinstance(value, str) else value
