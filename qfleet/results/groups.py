"""Which runs repeat one experiment, and what to call each set of them."""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from qfleet.monitoring.event_file import resumed_at
from qfleet.planning import presets, rules
from qfleet.results.history import History
from qfleet.sweep_folder import Sweep

Settings = dict[str, Any]

_INCIDENTAL = ("env", "seed", *rules.BUDGET, *rules.PLACEMENT)
_BY_BUDGET = "(set by the budget)"
_KEYS_IN_A_LABEL = 3


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[History]


def group_by_method(runs: Sequence[History]) -> list[Group]:
    """A group spans Atari games, which are summed up. Any other environment stands alone."""
    families = split(runs, lambda run: run.atari or run.env).values()
    return [group for family in families for group in _groups(family, _swept(family))]


def split[Item, Key: Hashable](
    items: Iterable[Item], key: Callable[[Item], Key]
) -> dict[Key, list[Item]]:
    parts: dict[Key, list[Item]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return parts


def differing(settings: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def spelled(value: object) -> str:
    """A setting's value as `--set` takes it. Never blank."""
    plain = isinstance(value, str) and value.strip()
    return str(value) if plain else json.dumps(value, ensure_ascii=False, default=str)


def _swept(runs: list[History]) -> list[str]:
    """What sweeps have varied on purpose, which sets runs apart even if it is only a placement."""
    sweeps = dict.fromkeys(run.sweep for run in runs if run.sweep)
    keys = [key for sweep in sweeps for key in Sweep(sweep).listed("vary")]
    # Targets that are files can differ too. That shows where runs would otherwise be the same.
    for group in _groups(runs, keys) if sweeps else ():
        in_sweeps = (run for run in group.runs if run.sweep)
        for twins in split(in_sweeps, lambda r: (r.sweep, r.env, r.settings["seed"])).values():
            keys += [key for key in differing([r.settings for r in twins]) if key in _INCIDENTAL]
    return list(dict.fromkeys(keys))


def _groups(runs: list[History], swept: list[str]) -> list[Group]:
    """Runs are alike in a setting if they have one value of it, or if their budgets set it."""
    stored = [_method(run, swept) for run in runs]
    asked = [
        method | dict.fromkeys(_set_by_budget(run) - set(swept), _BY_BUDGET)
        for run, method in zip(runs, stored, strict=True)
    ]
    groups = _alike(stored, asked)
    methods = [stored[g[0]] | dict.fromkeys(_apart(stored, g), _BY_BUDGET) for g in groups]
    beside_the_point = dict.fromkeys(set(differing(stored)) - set(differing(asked)))
    labels = _labels([method | beside_the_point for method in methods], swept)
    found = [
        Group(label, [runs[i] for i in sorted(g)]) for g, label in zip(groups, labels, strict=True)
    ]
    return sorted(found, key=_by_numbers) if all(run.sweep for run in runs) else found


def _method(run: History, swept: list[str]) -> Settings:
    """A setting that is None counts as absent, as it does in `differing`."""
    settings = (run.settings | run.by_game).items()
    return {k: v for k, v in settings if k in swept or (k not in _INCIDENTAL and v is not None)}


def _by_numbers(group: Group) -> list[Any]:
    """The order of a sweep's folders would put 16 before 2."""
    parts = re.split(r"(?<==)(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)", group.label)
    return [float(part) if i % 2 else part for i, part in enumerate(parts)]


def _alike(stored: list[Settings], asked: list[Settings]) -> list[list[int]]:
    """First those that were asked for alike, then those that came out alike all the same."""
    fitted = {key for method in asked for key, value in method.items() if value == _BY_BUDGET}
    rest = [{k: v for k, v in method.items() if k not in fitted} for method in asked]
    groups: list[list[int]] = []
    for kin in split(range(len(asked)), lambda i: rest.index(rest[i])).values():
        found: list[list[int]] = []
        for members in split(kin, lambda i: asked.index(asked[i])).values():
            for group in found:
                if not _apart(stored, group + members) & _apart(asked, group + members):
                    group += members
                    break
            else:
                found.append(members)
        groups += found
    return sorted(groups)


def _apart(methods: list[Settings], members: list[int]) -> set[str]:
    return set(differing([methods[i] for i in members]))


def _set_by_budget(run: History) -> set[str]:
    """A run folder does not say who chose a value. These have the one that a budget gives."""
    settings = run.settings
    preset = presets.PRESETS.get(str(settings.get("preset")), {})
    if "epsilon_steps" not in preset:
        return set()
    if "capacity" in settings:
        preset = preset | {"warmup": min(preset["warmup"], settings["capacity"])}
    schedules = differing([preset, presets.fit_to_budget(preset, 1)])

    def fitting(steps: int | None) -> set[str]:
        fitted = presets.fit_to_budget(preset, steps)
        return {key for key in schedules if settings.get(key) == fitted[key]}

    found = fitting(settings.get("steps"))
    if found != set(schedules):
        # A resume replaces the budget and keeps the schedules. The first budget was a little less
        # than the steps made by then, since actors hand in what they hold.
        for end in resumed_at(run.path)[:1]:
            budgets = range(end, max(0, end - 1000 - min(end // 20, 10_000)), -1)
            found = max([found, *map(fitting, budgets)], key=len)
    return found


def _labels(methods: list[Settings], swept: list[str]) -> list[str]:
    def named_by(keys: list[str]) -> list[str]:
        return [
            ", ".join(f"{k}={spelled(m[k])}" for k in keys if k in m) or f"no {' or '.join(keys)}"
            for m in methods
        ]

    keys = differing(methods)
    # A varied setting is named even where one value alone has started, so that labels match.
    needed = [key for key in swept if any(key in method for method in methods)]
    if len({*keys, *needed}) <= _KEYS_IN_A_LABEL:
        return named_by(list(dict.fromkeys(needed + keys)) or ["preset"])
    for key in keys:  # two presets differ in dozens of settings
        if len(set(named_by([*needed, key]))) > len(set(named_by(needed))):
            needed.append(key)
    return [label + ", …" * bool(set(keys) - set(needed)) for label in named_by(needed)]
