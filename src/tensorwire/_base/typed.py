"""Text as people type it, and as shells and env files leave it."""

import os

QUOTES = "\"'\u2018\u2019\u201c\u201d"


def unquoted(text: str) -> str:
    """Without the spaces and quotes around it. `docker run --env-file` keeps quotes, for one."""
    text = text.strip()
    while len(text) > 1 and text[0] in QUOTES and text[-1] in QUOTES:
        text = text[1:-1].strip()
    return text


def variable(*names: str) -> str:
    """The first of these environment variables that is not blank."""
    return next(filter(None, (unquoted(os.environ.get(name, "")) for name in names)), "")
