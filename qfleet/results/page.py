"""A report as one HTML page. It has no scripts and fetches nothing."""

from collections.abc import Callable, Iterator
from importlib import resources
from statistics import fmean

from qfleet.results import scores
from qfleet.results.aggregates import TITLES
from qfleet.results.env_section import env_section
from qfleet.results.final_scores import Result, level_with_the_best
from qfleet.results.findings import Findings
from qfleet.results.markup import Html, folded, table, tag
from qfleet.results.plots import Plots, labelled, legend
from qfleet.results.stats import Estimate
from qfleet.status_view import clock, count, figure

_OPEN_ENVS = 3  # with more, each has a small chart and the rest is folded
_SCORES = (
    "A run counts with its last evaluation, or else with its training score. The interval is "
    "Student's, at 95% over a group's runs. Where groups compete, bold marks the best mean and "
    "those that the seeds do not tell from it."
)
_HUMAN = (
    "0% is random play and 100% a human player, by the figures of DeepMind's dqn_zoo (Apache-2.0). "
    "Intervals are at 95%, from a bootstrap of each game's runs, and need two runs of every game. "
    "Atari-5 and Atari-10 estimate the median of all 57 games, and are rough below 40%."
)
_PUBLISHED = (
    "DQN and Rainbow are those of Google's Dopamine (Apache-2.0): training scores, as means of 5 "
    "seeds, with sticky actions and no no-op starts. They are taken at the least published number "
    "of frames that is no smaller than the runs' own."
)


def as_html(findings: Findings) -> str:
    envs = findings.results
    style = resources.files("qfleet.results").joinpath("report.css").read_text()
    runs = sum(len(result.runs) for results in envs.values() for result in results)
    size = f"{count(runs, 'run')} in {count(len(envs), 'environment')}"
    many = len(envs) > _OPEN_ENVS
    plots = {env: Plots(results, findings.labels, many) for env, results in envs.items()}
    page = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        tag("title", f"qfleet report: {size if many else ', '.join(envs)}"),
        f"<style>{style}</style></head><body>",
        tag("h1", "qfleet report"),
        tag("p", f"{size}."),
        *(tag("p", note.text, kind="note") for note in findings.notes),
        *_atari(findings),
        *_final_scores(findings),
    ]
    if many:
        page += [tag("section", *_overview(findings, plots)), tag("h2", "Each environment")]
        page += [folded(env, *env_section(its), kind="env") for env, its in plots.items()]
    else:
        page += [tag("section", tag("h2", env), *env_section(its)) for env, its in plots.items()]
    return "\n".join([*page, "</body></html>"])


def _atari(findings: Findings) -> Iterator[Html]:
    if not findings.atari:
        return
    names = [name for name in TITLES if any(name in a.figures for a in findings.atari)]
    rows = [
        [
            a.label if a.published else labelled(a.label, findings.labels),
            *(len(a.games), a.runs),
            *(_percentages(a.figures[name]) if name in a.figures else None for name in names),
        ]
        for a in findings.atari
    ]
    yield tag("h2", "Human-normalised scores")
    yield table(["group", "games", "runs", *(TITLES[name] for name in names)], rows, kind="atari")
    yield tag("p", _HUMAN)


def _percentages(estimate: Estimate) -> Html:
    interval = _interval(estimate, "{:.1%}".format)
    parts = [tag("span", interval, kind="aside")] if interval else []
    return tag("span", f"{estimate.value:.1%}", *parts)


def _interval(estimate: Estimate | None, show: Callable[[float], str]) -> str | None:
    if not estimate or estimate.low is None or estimate.high is None:
        return None
    return f"{show(estimate.low)} to {show(estimate.high)}"


def _final_scores(findings: Findings) -> Iterator[Html]:
    rows = []
    for results in findings.results.values():
        best = level_with_the_best(results) if len(results) > 1 else []
        rows += [_cells(result, result in best, findings.labels) for result in results]
    head = list(dict.fromkeys(title for row in rows for title in row))
    yield tag("h2", "Final scores")
    yield table(head, ([row.get(title) for title in head] for row in rows), kind="scores")
    yield tag("p", _SCORES)
    if any(aggregate.published for aggregate in findings.atari):
        yield tag("p", _PUBLISHED)


def _cells(result: Result, best: bool, labels: list[str]) -> dict[str, object]:
    unfinished = [tag("small", f"{n} unfinished")] if (n := len(result.unfinished)) else []
    cells = {
        "environment": result.env,
        "group": labelled(result.label, labels),
        "runs": tag("span", len(result.scored), *unfinished),
        "mean": tag("b" if best else "span", figure(result.mean.value)) if result.mean else None,
        "interval": _interval(result.mean, figure),
        "steps": f"{result.spent('steps'):,.0f}",
        "time": clock(result.spent("wall_seconds")),
    }
    if result.normalised:
        cells["of human"] = f"{fmean(result.normalised):.1%}"
    for agent in scores.PUBLISHED_AGENTS:
        if (score := result.published(agent)) is not None and result.published_frames:
            frames = tag("span", f"at {result.published_frames // 10**6}M", kind="aside")
            cells[agent] = tag("span", figure(score), frames)
    return dict(cells)


def _overview(findings: Findings, plots: dict[str, Plots]) -> Iterator[Html]:
    def charts(x: str) -> Html:
        return tag("div", *(its.overview(x) for its in plots.values()), kind="charts small")

    drawn = {result.label for its in plots.values() for result in its.drawn}
    yield tag("h2", "Curves")
    yield tag("p", "Each line is the mean of a group's runs, in its 95% bootstrap band.")
    yield legend(
        [[labelled(label, findings.labels)] for label in findings.labels if label in drawn]
    )
    yield folded("Against steps", charts("steps"), open="")
    yield folded("Against time", charts("wall_seconds"))
