"""Keeps secrets out of cache keys, which are stored and quoted in messages."""

import re

_SECRET_NAME = re.compile(r"secret|passw|passphrase|pwd|credential|(\b|_)(pass|pin)(\b|_)")
_SECRET_TEXT_NAME = re.compile(r"key|token(?!iz)|auth|bearer|cookie|header|sig|sas|conn|dsn|jwt")
_HARMLESS_TEXT = re.compile(r"(?!.*[A-Za-z0-9]{16})[\w .,/|<>{}\[\]-]{0,64}")


def may_be_secret(name: str, value: str | float) -> bool:
    """A number is judged by its name. Text is secret unless both it and its name look harmless."""
    if _SECRET_NAME.search(name.lower()):
        return True
    return isinstance(value, str) and bool(
        _SECRET_TEXT_NAME.search(name.lower()) or not _HARMLESS_TEXT.fullmatch(value)
    )
