"""Writes the tables of configuration.md from the config type and the presets."""

from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from qfleet import Config
from qfleet.planning.presets import PRESETS

PAGE = Path(__file__).with_name("configuration.md")
MARK = "<!-- The rest of this page is written by make_configuration.py. -->\n"
SECTIONS = {
    "env": "Environment",
    "steps": "Budget",
    "out": "Placement",
    "network": "Network",
    "gamma": "Learning",
    "replay": "Replay",
    "exploration": "Exploration",
    "eval_share": "Evaluation and checkpoints",
}
_BOUNDS = {"ge": "from", "gt": "above", "le": "to", "lt": "below"}


def render() -> str:
    lines = [PAGE.read_text().partition(MARK)[0] + MARK, "## Settings"]
    for key, field in Config.model_fields.items():
        if key in SECTIONS:
            lines += [
                "",
                f"### {SECTIONS[key]}",
                "",
                "| key | default | values | meaning |",
                "|---|---|---|---|",
            ]
        default = "" if field.is_required() else _show(field.get_default(call_default_factory=True))
        meaning = " ".join(str(field.description).split())
        lines.append(f"| `{key}` | {default} | {_values(field)} | {meaning} |")
    lines += ["", "## Presets", "", "An empty cell is the default above.", ""]
    lines += [f"| key | {' | '.join(PRESETS)} |", "|---" * (len(PRESETS) + 1) + "|"]
    for key in Config.model_fields:
        cells = [_show(preset[key]) if key in preset else "" for preset in PRESETS.values()]
        if any(cells):
            lines.append(f"| `{key}` | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _values(field: Any) -> str:
    """A setting's words and its tightest bounds, gathered from its nested annotations."""
    words: list[str] = []
    bounds: dict[str, float] = {}
    parts = [field]
    for part in parts:  # it grows as we go
        if get_origin(part) is Literal:
            words += get_args(part)
            continue
        for name in _BOUNDS:
            if (limit := getattr(part, name, None)) is not None:
                tightest = max if name.startswith("g") else min
                bounds[name] = tightest(limit, bounds.get(name, limit))
        is_field = hasattr(part, "metadata") and hasattr(part, "annotation")
        parts += [*part.metadata, part.annotation] if is_field else get_args(part)
    for loose, tight in (("ge", "gt"), ("le", "lt")):
        if tight in bounds:
            bounds.pop(loose, None)
    span = " ".join(
        f"{word} {_show(bounds[name])}" for name, word in _BOUNDS.items() if name in bounds
    )
    return ", ".join(filter(None, [span, *words]))


def _show(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_show, value))}]"
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "none"}[value]
    if isinstance(value, int):
        for unit, size in (("G", 10**9), ("M", 10**6), ("k", 10**3)):
            if value and value % size == 0:
                return f"{value // size}{unit}"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    PAGE.write_text(render())
