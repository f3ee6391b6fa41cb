"""The part of a report's page that is about one environment."""

from collections.abc import Iterator

import numpy as np

from qfleet.metrics import METRICS
from qfleet.results.final_scores import Result
from qfleet.results.groups import differing, spelled, split
from qfleet.results.history import INFO_KINDS, History
from qfleet.results.markup import Html, folded, table, tag
from qfleet.results.plots import Plots
from qfleet.status_view import clock, count, figure

_CHARTS = (
    ("steps", "train_score"),
    ("wall_seconds", "train_score"),
    ("steps", "eval_score"),
    ("wall_seconds", "eval_score"),
    ("steps", "mean_max_q"),
    ("steps", "loss"),
    ("wall_seconds", "steps_per_second"),
    ("wall_seconds", "updates_per_second"),
)
_RUN_COLUMNS = (
    *("run", "seed", "state", "time", "steps", "updates", "steps/s", "updates/s"),
    *("training score", "evaluation score"),
)
_RATES = (
    "The rates are the means of those in the run's status while it made steps, or updates. "
    "Start-up, waits for nodes and the final evaluation count only in the time."
)
_INFO = (
    "These are means over recent episodes, and then over a group's runs. NAME is an episode's "
    "last value, and NAME/sum the sum over its steps."
)
_OPEN_ROWS = 8  # a longer table starts folded
_INFO_CHARTED = 4


def env_section(plots: Plots) -> Iterator[Html]:
    runs = [run for result in plots.results for run in result.runs]
    yield from _troubles(runs)
    rows = [_run_row(run, plots.numbered(run, its)) for its in plots.results for run in its.runs]
    yield _foldable("Runs", len(rows), table(_RUN_COLUMNS, rows), tag("p", _RATES))
    if any(charts := [plots.chart(METRICS[y].title, x, y) for x, y in _CHARTS]):
        yield from plots.key()
        yield tag("div", *charts, kind="charts")
    else:
        yield tag("p", "Nothing has been measured yet.")
    yield from _info(plots, runs)
    yield _by_run("Settings", runs, [run.settings for run in runs])
    yield _by_run("Versions", runs, [run.versions for run in runs])


def _foldable(title: str, rows: int, *parts: Html) -> Html:
    return folded(title, *parts, open="") if rows <= _OPEN_ROWS else folded(title, *parts)


def _troubles(runs: list[History]) -> Iterator[Html]:
    found = [(run.name, symptom) for run in runs for symptom in run.symptoms]
    for run in runs:
        if run.status["state"] in ("failed", "unknown"):
            # A reason may hold a traceback, which ends with the error.
            reason = (run.status.get("reason") or "It has failed.").strip().rpartition("\n")[2]
            found.append((run.name, reason))
    lines = [
        tag("p", f"{', '.join(name for name, _ in its)}: {text}", kind="note")
        for text, its in split(found, lambda pair: pair[1]).items()
    ]
    if lines:
        yield _foldable("Symptoms and failures", len(lines), *lines)


def _run_row(run: History, name: Html) -> list[object]:
    status, step = run.status, run.stale_score_step
    notes = [] if step is None else [tag("small", f"from step {step:,}, not the final weights")]
    return [
        name,
        *(run.settings["seed"], status["state"], clock(status.get("wall_seconds", 0))),
        *(f"{status.get(counter, 0):,}" for counter in ("steps", "updates")),
        *(figure(run.rate(counter)) for counter in ("steps", "updates")),
        figure(status.get("train_score")),
        tag("span", figure(status.get("eval_score")), *notes),
    ]


def _info(plots: Plots, runs: list[History]) -> Iterator[Html]:
    rows = sorted(
        (row for result in plots.results for row in _info_rows(result)), key=lambda row: row[0]
    )
    # A constant makes a dull chart, and a success rate is what most people look for.
    names = sorted(_changing_info(runs), key=lambda name: ("success" not in name.lower(), name))
    charts = [
        plots.chart(f"{spelled(name)}, in {word}", "steps", name, kind)
        for name in names[:_INFO_CHARTED]
        for kind, word in INFO_KINDS.items()
    ]
    parts = [tag("div", *charts, kind="charts")] if charts else []
    if len(names) > _INFO_CHARTED:
        parts.append(
            tag("p", f"{_INFO_CHARTED} of {count(len(names), 'changing number')} are drawn.")
        )
    if rows:
        parts += [table(["name", "group", *INFO_KINDS.values()], rows, "info"), tag("p", _INFO)]
    if parts:
        yield _foldable("Numbers from the environment's info", len(rows), *parts)


def _info_rows(result: Result) -> Iterator[list[str]]:
    kinds = [result.info(kind) for kind in INFO_KINDS]
    for name in dict.fromkeys(name for means in kinds for name in means):
        yield [spelled(name), result.label, *(figure(means.get(name)) for means in kinds)]


def _changing_info(runs: list[History]) -> set[str]:
    columns = (
        pair for run in runs for kind in INFO_KINDS for pair in run.info_columns[kind].items()
    )
    return {
        name
        for name, its in split(columns, lambda pair: pair[0]).items()
        if np.fmin.reduce(values := np.concatenate([c for _, c in its])) < np.fmax.reduce(values)
    }


def _by_run(title: str, runs: list[History], values: list[dict]) -> Html:
    parts = []
    if keys := differing(values):
        rows = [[key, *(spelled(v[key]) if key in v else None for v in values)] for key in keys]
        parts.append(table(["differing", *(run.name for run in runs)], rows))
    if shared := [(key, spelled(value)) for key, value in values[0].items() if key not in keys]:
        parts.append(table(["shared" if keys else "name", "value"], shared))
    return folded(title, *parts)
