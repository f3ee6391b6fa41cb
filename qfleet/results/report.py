"""One HTML page about some runs. It has no scripts and fetches nothing."""

from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

from qfleet.metrics import METRICS
from qfleet.results import scores
from qfleet.results.chart import Line, chart, colour
from qfleet.results.curves import curve, is_number
from qfleet.results.destination import require_destination
from qfleet.results.groups import Group, differing, group_by_method
from qfleet.results.history import History, read_histories
from qfleet.results.markup import Html, table, tag
from qfleet.run import Run
from qfleet.status_view import clock, count, figure
from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically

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
_MEANS = (
    "Thin lines are runs, with their numbers. A thick line, in its 95% confidence band, is the "
    "mean of a group's runs that reach that far. It is drawn only where more than half of them do."
)


def write_report(runs: list[Run], out: Path) -> None:
    require_destination(out, ".html", ".htm")
    if not runs:
        raise QfleetError("A report needs at least one run.")
    histories = read_histories(runs)
    envs = _by_env(histories)
    style = resources.files("qfleet.results").joinpath("report.css").read_text()
    page = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        tag("title", f"qfleet report: {', '.join(envs)}"),
        f"<style>{style}</style></head><body>",
        tag("h1", "qfleet report"),
        *_atari_section([run for run in histories if run.atari and run.env in scores.baselines()]),
        *(tag("section", *_env_section(env, its_runs)) for env, its_runs in envs.items()),
        "</body></html>",
    ]
    write_atomically(out, "\n".join(page).encode(errors="replace"))  # a path need not be UTF-8


def _by_env(runs: list[History]) -> dict[str, list[History]]:
    return {env: [run for run in runs if run.env == env] for env in (run.env for run in runs)}


def _env_section(env: str, runs: list[History]) -> Iterator[Html]:
    groups = group_by_method(runs)
    yield tag("h2", env)
    listed = [(run, i) for i, group in enumerate(groups) for run in group.runs]
    numbers = {run.name: number for number, (run, _) in enumerate(listed, 1)}
    rows = [_run_row(run, _numbered(run, numbers[run.name], i)) for run, i in listed]
    yield table(_RUN_COLUMNS, rows)
    yield tag("p", _RATES)
    for run in runs:
        if run.status["state"] in ("failed", "unknown"):
            yield tag("p", f"{run.name}: {_last_line(run.status['reason'])}")
    yield from _charts(groups, numbers)
    yield from _settings(runs)


def _last_line(text: str) -> str:
    """A reason may hold a traceback, which ends with the error."""
    return text.strip().rpartition("\n")[2]


def _run_row(run: History, name: Html) -> list[object]:
    status, note = run.status, _staleness(run)
    return [
        name,
        *(run.settings.get("seed"), status["state"], clock(status.get("wall_seconds", 0))),
        *(f"{status.get(counter, 0):,}" for counter in ("steps", "updates")),
        *(figure(run.rate(counter)) for counter in ("steps", "updates")),
        figure(status.get("train_score")),
        tag("span", figure(status.get("eval_score")), *([tag("small", note)] if note else [])),
    ]


def _charts(groups: list[Group], numbers: dict[str, int]) -> Iterator[Html]:
    def lines(group: Group, x: str, y: str) -> list[Line]:
        return [Line(numbers[run.name], run.name, curve(run.records, x, y)) for run in group.runs]

    charts = "".join(
        chart(METRICS[y].title, [lines(group, x, y) for group in groups], x != "steps")
        for x, y in _CHARTS
    )
    if not charts:
        yield tag("p", "Nothing has been measured yet.")
        return
    legend = []
    for i, group in enumerate(groups):
        label = tag("li", _swatch(i), f"{group.label} ({count(len(group.runs), 'run')})")
        names = [_numbered(run, numbers[run.name], i) for run in group.runs]
        legend.append(tag("div", tag("ul", label), *names))
    yield tag("div", *legend, kind="legend")
    if len(numbers) > len(groups):
        yield tag("p", _MEANS)
    yield tag("div", Html(charts), kind="charts")


def _settings(runs: list[History]) -> Iterator[Html]:
    names = [run.name for run in runs]
    for title, values in (
        ("Settings", [run.settings for run in runs]),
        ("Versions", [run.versions for run in runs]),
    ):
        parts = [tag("summary", title)]
        if keys := differing(values):
            rows = [[key, *(each.get(key) for each in values)] for key in keys]
            parts.append(table(["differing", *names], rows))
        shared = [(key, value) for key, value in values[0].items() if key not in keys]
        yield tag("details", *parts, table(["shared" if keys else "name", "value"], shared))


def _atari_section(runs: list[History]) -> Iterator[Html]:
    groups = group_by_method([run for run in runs if _last_score(run) is not None])
    if not groups:
        return
    columns = [_by_env(group.runs) for group in groups]
    rows: list[list[object]] = []
    for game in sorted({game for column in columns for game in column}):
        cells = [_game_cell(column.get(game)) for column in columns]
        rows.append([game, *(f"{score:,.1f}" for score in scores.baselines()[game]), *cells])
    rows.append([tag("b", "Interquartile mean"), "", "", *map(_overall_cell, columns)])
    yield tag("h2", "Human-normalised scores")
    yield table(["game", "random", "human", *(group.label for group in groups)], rows)
    yield tag(
        "p",
        "0% is random play and 100% a human player, by the figures of DeepMind's dqn_zoo "
        "(Apache-2.0). A run counts with its last evaluation, or else with its training score.",
    )


def _last_score(run: History) -> Any:
    return next(filter(is_number, map(run.status.get, ("eval_score", "train_score"))), None)


def _normalised(run: History) -> float:
    return scores.human_normalised(run.env, _last_score(run))


def _game_cell(runs: list[History] | None) -> Html | None:
    if not runs:
        return None
    mean = fmean(map(_normalised, runs))
    notes = [tag("small", f"{run.name}: {note}") for run in runs if (note := _staleness(run))]
    return tag("span", f"{mean:.1%} ({count(len(runs), 'run')})", *notes)


def _overall_cell(games: dict[str, list[History]]) -> Html:
    mean = scores.interquartile_mean([list(map(_normalised, runs)) for runs in games.values()])
    stale = sum(bool(_staleness(run)) for runs in games.values() for run in runs)
    notes = [tag("small", f"with {count(stale, 'score')} not of final weights")] * bool(stale)
    return tag("span", tag("b", f"{mean:.1%} ({count(len(games), 'game')})"), *notes)


def _staleness(run: History) -> str | None:
    step = run.stale_score_step
    return None if step is None else f"from step {step:,}, not the final weights"


def _swatch(group: int) -> Html:
    return tag("span", kind="swatch", style=f"background:{colour(group)}")


def _numbered(run: History, number: int, group: int) -> Html:
    badge = tag("span", kind="number", style=f"border-color:{colour(group)}", data_number=number)
    return tag("span", badge, run.name)
