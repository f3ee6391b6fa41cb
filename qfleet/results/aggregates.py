"""One figure for many Atari games, of a group or of a published agent."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from qfleet.results import scores, stats
from qfleet.results.final_scores import Result
from qfleet.results.groups import split

TITLES = {
    "iqm": "interquartile mean",
    "median": "median",
    "atari5": "Atari-5",
    "atari10": "Atari-10",
}


@dataclass(frozen=True)
class Aggregate:
    label: str
    games: Mapping[str, Sequence[float]]  # human-normalised scores
    published: bool
    figures: dict[str, stats.Estimate] = field(default_factory=dict)
    resampled_iqm: np.ndarray | None = None

    @property
    def runs(self) -> int | None:
        return None if self.published else sum(map(len, self.games.values()))

    def differs_from(self, other: Aggregate) -> bool:
        if self.resampled_iqm is None or other.resampled_iqm is None:
            return False
        low, high = stats.percentile_interval(self.resampled_iqm - other.resampled_iqm)
        return low > 0 or high < 0


def aggregates(results: Iterable[Result]) -> list[Aggregate]:
    """Each group, then the published agents on the games of those whose protocol matches."""
    groups = split((result for result in results if result.normalised), lambda r: r.label)
    ours = [
        _aggregate(label, {result.env: result.normalised for result in games}, seed)
        for seed, (label, games) in enumerate(groups.items())
    ]
    comparable = [its for its in groups.values() if all(r.published_frames for r in its)]
    return [*ours, *_published(comparable)]


def _published(groups: list[list[Result]]) -> Iterator[Aggregate]:
    games = {result.env for group in groups for result in group}
    budgets = {scores.published_frames(4 * fmean(r.spent("steps") for r in g)) for g in groups}
    for frames in sorted({*budgets, scores.PUBLISHED_FRAMES[-1]}):
        for agent in scores.PUBLISHED_AGENTS:
            known = scores.published(agent, frames).items()
            if means := {g: [scores.human_normalised(g, s)] for g, s in known if g in games}:
                yield _aggregate(f"{agent} at {frames // 10**6}M frames", means, None)


def _aggregate(label: str, games: Mapping[str, Sequence[float]], seed: int | None) -> Aggregate:
    """Each group has its own `seed`, so that their resamples are independent."""
    values = _figures({game: np.array(runs) for game, runs in games.items()})
    # A game with one run would seem to have no spread at all.
    if seed is None or min(map(len, games.values())) < 2:
        figures = {name: stats.Estimate(float(value)) for name, value in values.items()}
        return Aggregate(label, games, seed is None, figures)
    drawn = stats.stratified_resamples(list(games.values()), seed)
    resampled = _figures(dict(zip(games, drawn, strict=True)))
    figures = {
        name: stats.Estimate(float(value), *stats.percentile_interval(resampled[name]))
        for name, value in values.items()
    }
    return Aggregate(label, games, False, figures, resampled["iqm"])


def _figures(games: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each game is [..., runs]."""
    means = {game: runs.mean(-1) for game, runs in games.items()}
    figures = {
        "iqm": stats.interquartile_mean(list(games.values())),
        "median": np.median(list(means.values()), axis=0),
    }
    for name, weights in (("atari5", scores.ATARI_5), ("atari10", scores.ATARI_10)):
        if weights.keys() <= games.keys():
            figures[name] = scores.median_estimate(weights, means)
    return figures
