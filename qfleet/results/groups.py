"""Which runs repeat one experiment, and what to call each set of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qfleet.monitoring.event_file import resumed_at
from qfleet.planning import presets, rules
from qfleet.results.history import History

Settings = dict[str, Any]

_INCIDENTAL = ("env", "seed", *rules.BUDGET, *rules.PLACEMENT)
_BY_BUDGET = "(set by the budget)"
_KEYS_IN_A_LABEL = 3


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[History]


def group_by_method(runs: Sequence[History]) -> list[Group]:
    """Runs are alike in a setting if they have one value of it, or if their budgets set it."""
    stored = [{k: v for k, v in run.settings.items() if k not in _INCIDENTAL} for run in runs]
    asked = [
        method | dict.fromkeys(_set_by_budget(run), _BY_BUDGET)
        for run, method in zip(runs, stored, strict=True)
    ]

    def apart(methods: list[Settings], members: list[int]) -> set[str]:
        return set(differing([methods[i] for i in members]))

    # First those that were asked for alike, then those that came out alike all the same.
    firsts = [asked.index(method) for method in asked]
    groups: list[list[int]] = []
    for first in dict.fromkeys(firsts):
        members = [i for i, its_first in enumerate(firsts) if its_first == first]
        for group in groups:
            if not apart(stored, group + members) & apart(asked, group + members):
                group += members
                break
        else:
            groups.append(members)
    methods = [stored[g[0]] | dict.fromkeys(apart(stored, g), _BY_BUDGET) for g in groups]
    beside_the_point = dict.fromkeys(set(differing(stored)) - set(differing(asked)))
    labels = _labels([method | beside_the_point for method in methods])
    return [
        Group(label, [runs[i] for i in sorted(group)])
        for group, label in zip(groups, labels, strict=True)
    ]


def differing(settings: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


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


def _labels(methods: list[Settings]) -> list[str]:
    def named_by(keys: list[str]) -> list[str]:
        return [", ".join(f"{k}={m[k]}" if k in m else f"no {k}" for k in keys) for m in methods]

    keys = differing(methods) or ["preset"]
    if len(keys) <= _KEYS_IN_A_LABEL:
        return named_by(keys)
    needed: list[str] = []  # two presets differ in dozens of settings
    for key in keys:
        if len(set(named_by([*needed, key]))) > len(set(named_by(needed))):
            needed.append(key)
    return [f"{label}, …" for label in named_by(needed)]
