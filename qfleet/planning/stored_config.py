"""The settings as a run folder keeps them, and the way back to a Config."""

from typing import Any

from qfleet.planning import rules
from qfleet_core.errors import QfleetError
from qfleet_core.settings import config_file, imports
from qfleet_core.settings.config import ARGUMENTS, CODE, Config

_LOST = "<not importable>"


def describe(config: Config, atari: bool) -> dict[str, Any]:
    """Every setting that has an effect, with code by its import path."""
    left_out = {"out", *rules.void_settings(config, atari)}
    settings = {key: value for key, value in config if key not in left_out}
    for key in CODE:
        if rules.is_own(settings.get(key)):
            settings[key] = imports.path_of(settings[key]) or _LOST
    for key in settings.keys() & set(ARGUMENTS):
        if not config_file.can_dump(settings[key]):
            settings[key] = _LOST
    return settings


def is_lost(value: object) -> bool:
    return isinstance(value, str) and value == _LOST


def completed(stored: dict[str, Any]) -> dict[str, Any]:
    """A setting that is newer than a run is off, whatever its preset or its default is today."""
    return dict(Config(env="")) | {"action_mask": False} | stored


def restore(stored: dict[str, Any], needed: tuple[str, ...], **again: Any) -> Config:
    """`needed` names the code that the caller will run; what was lost of it must come `again`."""
    settings = stored | {key: value for key, value in again.items() if value is not None}
    for key in [key for key, value in settings.items() if is_lost(value)]:
        if key in needed:
            raise QfleetError(
                f"This run's {key} has no import path, as happens in a notebook or a script. "
                f"From Python, pass it again as {key}=..."
            )
        if key != "env":
            del settings[key]
    return Config(**settings)
