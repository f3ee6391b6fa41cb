"""From targets, seeds and varied settings to the configs of a sweep. Nothing is written here."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from qfleet import api
from qfleet_core.errors import QfleetError
from qfleet_core.settings import config_file
from qfleet_core.settings.config import Config

MAX_RUNS = 10_000
_INSTEAD = {"seed": "--seeds", "env": "the targets", "out": "--out"}


@dataclass(frozen=True, eq=False)
class Variant:
    """One target with one value for each varied setting: a group of runs, one for each seed."""

    target: str
    values: dict[str, Any]  # of the varied settings, as `plain` gives them
    config: Config
    explicit: dict[str, Any]  # the caller's settings, without those of the target's file
    inherited: set[str]


@dataclass(frozen=True)
class Grid:
    variants: list[Variant]
    seeds: list[int]
    settings: dict[str, Any]  # what all runs have in common, as `plain` gives it


def parse_seeds(text: str) -> int | list[int]:
    if not re.fullmatch(r"\d{1,30}(,\d{1,30})*,?", compact := text.replace(", ", ",")):
        raise QfleetError(f"--seeds takes a count, such as 3, or a list, such as 7,8,9: {text!r}.")
    return [int(seed) for seed in compact.split(",") if seed] if "," in text else int(text)


def parse_vary(pairs: list[str]) -> dict[str, list[Any]]:
    """From `KEY=A,B` texts. Each value is read as `--set` would read it."""
    vary: dict[str, list[Any]] = {}
    for pair in pairs:
        key, _, text = pair.partition("=")
        if not all(texts := _split(text)):
            raise QfleetError(f"--vary takes KEY=A,B,... with no empty value, not {pair!r}.")
        if key in vary:
            raise QfleetError(f"{key} is varied twice.")
        values = [config_file.assignments([f"{key}={each}"]) for each in texts]
        vary[key] = [_at(settings, _normal(key)) for settings in values]
    return vary


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""(?<!\w)(?:"[^"]*"|'[^']*')|.""", text, re.DOTALL):
        depth += (token in ("[", "(", "{")) - (token in ("]", ")", "}"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def make_grid(
    targets: api.Target | Iterable[api.Target],
    seeds: int | Iterable[int],
    vary: Mapping[str, Iterable[Any]],
    settings: dict[str, Any],
) -> Grid:
    for key in _INSTEAD.keys() & {*settings, *map(_normal, vary)}:
        raise QfleetError(f"In a sweep, {key} comes from {_INSTEAD[key]}.")
    common = Config(env="", **settings).given()
    del common["env"]
    named, axes = _targets(targets), _axes(vary, common)
    listed = _listed("seeds", range(1, seeds + 1) if type(seeds) is int else seeds)
    require_size(math.prod(map(len, (named, listed, *axes.values()))))
    variants = [
        _variant(name, target, common, dict(zip(axes, values, strict=True)))
        for name, target in named.items()
        for values in itertools.product(*axes.values())
    ]
    return Grid(variants, _distinct("seed", listed), flat(common))


def require_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise QfleetError(f"The grid has {runs:,} runs, and a sweep takes at most {MAX_RUNS:,}.")


def _variant(
    name: str, target: api.Target, common: dict[str, Any], values: dict[str, Any]
) -> Variant:
    explicit = _with(common, values)
    config, inherited = api.layered(target, explicit)
    given = config.given()
    return Variant(name, plain(values), config, {key: given[key] for key in explicit}, inherited)


def _targets(targets: api.Target | Iterable[api.Target]) -> dict[str, api.Target]:
    single = isinstance(targets, str | Config) or not isinstance(targets, Iterable)
    listed: list[Any] = [targets] if single else _listed("targets", targets)
    named: dict[str, api.Target] = {}
    _require_distinct("targets", [_name_of(target) for target in listed])
    for target in listed:
        games = _games(target) if isinstance(target, str) else []
        named |= {_name_of(each): each for each in games or [target]}
    return named


def _games(name: str) -> list[str]:
    from qfleet.results.scores import ATARI_5, ATARI_10, baselines

    sets: dict[str, Iterable[str]] = {
        "atari5": ATARI_5,
        "atari10": ATARI_10,
        "atari57": baselines(),
    }
    return list(sets.get(name, ()))


def _name_of(target: Any) -> str:
    if isinstance(target, Config):  # two of them may have one environment
        settings = flat(target.given())
        return " ".join(
            [settings.pop("env"), *(f"{k}={json.dumps(v)}" for k, v in settings.items())]
        )
    if isinstance(target, str | os.PathLike):
        return os.path.normpath(target)
    if not callable(target):
        raise QfleetError(f"A target is a name, a factory, a Config or a file, not {target!r:.60}.")
    return str(plain(target))


def _axes(vary: Mapping[str, Iterable[Any]], common: dict[str, Any]) -> dict[str, list[Any]]:
    """The values of each varied setting, as Config takes them."""
    axes: dict[str, list[Any]] = {}
    for key, values in ((_normal(key), values) for key, values in vary.items()):
        if key == "address":
            raise QfleetError("address cannot be varied: a sweep uses one Ray.")
        for others, problem in ((axes, "varied twice"), (flat(common), "both set and varied")):
            if any(f"{a}.".startswith(f"{b}.") for o in others for a, b in ((key, o), (o, key))):
                raise QfleetError(f"{key} is {problem}.")
        axes[key] = _distinct(key, _listed(key, values))
    return axes


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise QfleetError(f"{name} takes a list of values, not {values!r:.60}.")
    listed = list(itertools.islice(values, MAX_RUNS + 1))
    if not 0 < len(listed) <= MAX_RUNS:
        raise QfleetError(f"{name} takes from 1 to {MAX_RUNS:,} values.")
    return plain(listed) if hasattr(values, "tolist") else listed


def _distinct(key: str, values: Iterable[Any]) -> list[Any]:
    """Checked and converted first, so that `1e-3` and `0.001` are one value."""
    taken = [_at(Config(**_with({"env": ""}, {key: value})).given(), key) for value in values]
    _require_distinct(key, taken)
    return taken


def _require_distinct(name: str, values: list[Any]) -> None:
    seen = set()
    for text in (json.dumps(plain(value), sort_keys=True) for value in values):
        if text in seen:
            raise QfleetError(f"{name} has the value {text} twice.")
        seen.add(text)


def _normal(key: str) -> str:
    section, dot, name = str(key).partition(".")
    return config_file.normal_key(section) + dot + name


def _at(settings: dict[str, Any], key: str) -> Any:
    section, dot, name = key.partition(".")
    return settings[section][name] if dot else settings[section]


def _with(settings: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """`values` may have keys such as `env_args.NAME`."""
    settings = dict(settings)
    for key, value in values.items():
        section, dot, name = key.partition(".")
        settings[section] = settings.get(section, {}) | {name: value} if dot else value
    return settings


def flat(settings: dict[str, Any]) -> dict[str, Any]:
    """As `plain` gives them, with keys such as `env_args.NAME`."""
    return config_file.flattened(plain(settings))


def plain(value: Any) -> Any:
    """A form that JSON keeps, and that is the same in the next process."""
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if hasattr(value, "tolist") and not callable(value):  # NumPy's
        return plain(value.tolist())
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", repr(value))
