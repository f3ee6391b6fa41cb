"""What all of an agent's parts have in common, built-in or a user's own."""

from typing import Any

from qfleet_core.errors import QfleetError


def is_capturable(part: Any) -> bool:
    """Whether it says that it launches the same kernels at every call, as a graph needs.

    That is not inherited, because a graph would silently freeze what a subclass does in Python.
    """
    declared = vars(type(part)) | getattr(part, "__dict__", {})
    return bool(declared.get("capturable"))


def require_subclass[Part](setting: str, code: Any, base: type[Part]) -> type[Part]:
    if not (isinstance(code, type) and issubclass(code, base)):
        raise QfleetError(f"{setting} must be a subclass of qfleet.{base.__name__}, not {code!r}.")
    return code
