"""A sweep's status as text."""

import json
from typing import Any

from qfleet.status_view import clock, count, figure

_MAX_LISTED = 12


def group_label(values: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        printable = isinstance(value, str) and value.isprintable()
        return value if printable else json.dumps(value, separators=(",", ":"))

    return " ".join(f"{key}={text(values[key])}" for key in sorted(values))


def first_line(text: str) -> str:
    return (text.strip().splitlines() or [""])[0]


def tally(status: dict[str, Any]) -> str:
    counts = status["counts"]
    parts = [f"{counts['finished']:,} of {count(len(status['runs']), 'run')} done"]
    parts += [f"{counts[s]:,} {s}" for s in ("running", "stopped", "failed") if counts[s]]
    if status["seconds_left"]:
        parts.append(f"about {clock(status['seconds_left'])} left")
    return ", ".join(parts)


def best(status: dict[str, Any]) -> list[str]:
    return [
        f"{group['target']}: {figure(group['score'])} over {count(group['runs'], 'run')}"
        + f", with {group_label(group['values'])}" * bool(group["values"])
        for group in status["best"]
    ]


def summary(status: dict[str, Any], most: int = _MAX_LISTED) -> list[str]:
    lines = best(status)
    if len(lines) > most:
        lines[most:] = [f"and {len(lines) - most} more targets"]
    lines = [f"{'' if index else 'best':<11}{line}" for index, line in enumerate(lines)]
    return [f"{status['state']:<11}{tally(status)}", *lines]


def table(status: dict[str, Any], states: tuple[str, ...], most: int) -> list[str]:
    rows = [row for state in states for row in status["runs"] if row["state"] == state]
    lines = ["", _row("state", "done", "steps", "score", "run")] if rows else []
    for row in rows[:most]:
        why = f": {first_line(row['reason'])}" if row["state"] == "failed" else ""
        cells = (f"{row['progress']:.0%}", f"{row['steps']:,}", figure(row["score"]))
        lines.append(_row(row["state"], *cells, row["name"] + why))
    return lines + [f"and {len(rows) - most:,} more, which `status --json` lists"] * (
        len(rows) > most
    )


def _row(*cells: str) -> str:
    return "{:<11}{:>4}{:>14}{:>9}  {}".format(*cells)


def panel(status: dict[str, Any]) -> list[str]:
    return summary(status) + table(status, ("running",), _MAX_LISTED)


def full(status: dict[str, Any]) -> list[str]:
    order = ("running", "failed", "stopped", "finished", "waiting")
    return summary(status, len(status["best"])) + table(status, order, 40)


def ending(status: dict[str, Any]) -> str:
    advice = "" if status["state"] == "finished" else " The same sweep command goes on with it."
    return f"The sweep has {status['state']}: {tally(status)}.{advice}"
