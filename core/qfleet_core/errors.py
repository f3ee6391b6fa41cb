"""The one exception that users are meant to read."""

import difflib
import sys
from collections.abc import Iterable


class QfleetError(Exception):
    """A failure whose message names the cause. The command line shows it with no traceback."""


def require_supported_system() -> None:
    if sys.platform == "win32":
        raise QfleetError("qfleet needs Linux. On Windows, install and run it inside WSL.")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known word is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
