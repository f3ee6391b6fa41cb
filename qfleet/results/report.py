"""One HTML page about some runs. It has no scripts and fetches nothing."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

from qfleet.results import scores
from qfleet.results.chart import chart, colour
from qfleet.results.curves import curve, is_number
from qfleet.results.destination import require_destination
from qfleet.results.history import Group, History, differing, group_by_method, read_histories
from qfleet.run import Run
from qfleet.status_view import clock, count, figure
from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically

_CHARTS = (
    ("Training score", "steps", "train_score"),
    ("Training score", "wall_seconds", "train_score"),
    ("Evaluation score", "steps", "eval_score"),
    ("Evaluation score", "wall_seconds", "eval_score"),
    ("Mean max Q", "steps", "mean_max_q"),
    ("Loss", "steps", "loss"),
    ("Steps a second", "wall_seconds", "steps_per_second"),
    ("Updates a second", "wall_seconds", "updates_per_second"),
)
_RUN_COLUMNS = (
    *("run", "seed", "state", "time", "steps", "updates", "steps/s", "updates/s"),
    *("training score", "evaluation score"),
)


class _Html(str):
    """Markup. Every other value is escaped on its way into the page."""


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
        _tag("title", f"qfleet report: {', '.join(envs)}"),
        f"<style>{style}</style></head><body>",
        _tag("h1", "qfleet report"),
        *_atari_section([run for run in histories if run.atari and run.env in scores.baselines()]),
        *(_tag("section", *_env_section(env, its_runs)) for env, its_runs in envs.items()),
        "</body></html>",
    ]
    write_atomically(out, "\n".join(page).encode(errors="replace"))  # a path need not be UTF-8


def _by_env(runs: list[History]) -> dict[str, list[History]]:
    return {env: [run for run in runs if run.env == env] for env in (run.env for run in runs)}


def _env_section(env: str, runs: list[History]) -> Iterator[_Html]:
    groups = group_by_method(runs)
    yield _tag("h2", env)
    rows = [_run_row(run, i) for i, group in enumerate(groups) for run in group.runs]
    yield _table(_RUN_COLUMNS, rows)
    for run in runs:
        if run.status["state"] in ("failed", "unknown"):
            yield _tag("p", f"{run.name}: {_last_line(run.status['reason'])}")
    yield from _charts(groups)
    yield from _settings(runs)


def _last_line(text: str) -> str:
    """A reason may hold a traceback, which ends with the error."""
    return text.strip().rpartition("\n")[2]


def _run_row(run: History, group: int) -> list[object]:
    status = run.status
    seconds = status.get("wall_seconds", 0)
    totals = [status.get("steps", 0), status.get("updates", 0)]
    return [
        _Html(_swatch(group) + escape(run.name)),
        *(run.settings.get("seed"), status["state"], clock(seconds)),
        *(f"{total:,}" for total in totals),
        *(figure(total / seconds if seconds else None) for total in totals),
        *(figure(status.get(key)) for key in ("train_score", "eval_score")),
    ]


def _charts(groups: list[Group]) -> Iterator[_Html]:
    charts = "".join(
        chart(title, [[curve(r.records, x, y) for r in g.runs] for g in groups], x != "steps")
        for title, x, y in _CHARTS
    )
    if not charts:
        yield _tag("p", "Nothing has been measured yet.")
        return
    legend = [
        _tag("li", _swatch(i), f"{group.label} ({count(len(group.runs), 'run')})")
        for i, group in enumerate(groups)
    ]
    yield _tag("ul", *legend, kind="legend")
    if any(len(group.runs) > 1 for group in groups):
        text = "Thin lines are runs. A thick line is their mean, in its 95% confidence band."
        yield _tag("p", text)
    yield _tag("div", _Html(charts), kind="charts")


def _settings(runs: list[History]) -> Iterator[_Html]:
    names = [run.name for run in runs]
    for title, values in (
        ("Settings", [run.settings for run in runs]),
        ("Versions", [run.versions for run in runs]),
    ):
        parts = [_tag("summary", title)]
        if keys := differing(values):
            rows = [[key, *(each.get(key) for each in values)] for key in keys]
            parts.append(_table(["differing", *names], rows))
        shared = [(key, value) for key, value in values[0].items() if key not in keys]
        yield _tag("details", *parts, _table(["shared" if keys else "name", "value"], shared))


def _atari_section(runs: list[History]) -> Iterator[_Html]:
    groups = group_by_method([run for run in runs if _last_score(run) is not None])
    if not groups:
        return
    columns = [
        {
            game: [scores.human_normalised(game, _last_score(run)) for run in its_runs]
            for game, its_runs in _by_env(group.runs).items()
        }
        for group in groups
    ]
    rows: list[list[object]] = []
    for game in sorted({game for column in columns for game in column}):
        cells = [_game_cell(column.get(game)) for column in columns]
        rows.append([game, *(f"{score:,.1f}" for score in scores.baselines()[game]), *cells])
    overall = [
        f"{scores.interquartile_mean(list(column.values())):.1%} ({count(len(column), 'game')})"
        for column in columns
    ]
    rows.append([_tag("b", cell) for cell in ("Interquartile mean", "", "", *overall)])
    yield _tag("h2", "Human-normalised scores")
    yield _table(["game", "random", "human", *(group.label for group in groups)], rows)
    yield _tag(
        "p",
        "0% is random play and 100% a human player, by the figures of DeepMind's dqn_zoo "
        "(Apache-2.0). A run counts with its last evaluation, or else with its training score.",
    )


def _last_score(run: History) -> Any:
    return next(filter(is_number, map(run.status.get, ("eval_score", "train_score"))), None)


def _game_cell(normalised: list[float] | None) -> str | None:
    return f"{fmean(normalised):.1%} ({count(len(normalised), 'run')})" if normalised else None


def _swatch(group: int) -> _Html:
    return _Html(f'<span class="swatch" style="background:{colour(group)}"></span>')


def _table(head: Sequence[object], rows: Iterable[Sequence[object]]) -> _Html:
    lines = [_tag("tr", *(_tag("th", cell) for cell in head))]
    lines += [_tag("tr", *(_tag("td", "-" if c is None else c) for c in row)) for row in rows]
    return _tag("div", _tag("table", *lines), kind="table")


def _tag(name: str, *children: object, kind: str = "") -> _Html:
    inner = "".join(c if isinstance(c, _Html) else escape(str(c)) for c in children)
    attribute = f' class="{kind}"' if kind else ""
    return _Html(f"<{name}{attribute}>{inner}</{name}>")
