"""What each group has reached in each environment."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from qfleet.results import scores, stats
from qfleet.results.groups import Group, split
from qfleet.results.history import History


@dataclass(frozen=True, eq=False)
class Result:
    """The runs of one group in one environment."""

    env: str
    label: str
    runs: list[History]

    @functools.cached_property
    def scored(self) -> list[History]:
        return [run for run in self.runs if run.scored_by]

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.scored]

    @functools.cached_property
    def mean(self) -> stats.Estimate | None:
        return stats.mean(self.scores) if self.scored else None

    @property
    def normalised(self) -> list[float]:
        """Empty unless it is an Atari game with a known human score."""
        known = self.runs[0].atari and self.env in scores.baselines()
        return [scores.human_normalised(self.env, score) for score in self.scores] if known else []

    @property
    def unfinished(self) -> list[History]:
        return [run for run in self.scored if run.status["state"] != "finished"]

    def spent(self, counter: str) -> float:
        return fmean(run.status.get(counter, 0) for run in self.scored or self.runs)

    @property
    def published_frames(self) -> int | None:
        """The budget at which published scores compare with these. None under another protocol."""
        if not (self.normalised and all(map(_has_the_published_protocol, self.runs))):
            return None
        return scores.published_frames(4 * self.spent("steps"))

    def published(self, agent: str, frames: int | None = None) -> float | None:
        if not self.published_frames:
            return None
        return scores.published(agent, frames or self.published_frames).get(self.env)

    def info(self, kind: str) -> dict[str, float]:
        """The mean of each of the last numbers from `info`, over the runs that have it."""
        pairs = (pair for run in self.runs for pair in run.info(kind).items())
        by_name = split(pairs, lambda pair: pair[0])
        return {name: fmean(value for _, value in its) for name, its in by_name.items()}


def results_by_env(groups: Sequence[Group]) -> dict[str, list[Result]]:
    results = (
        Result(env, group.label, runs)
        for group in groups
        for env, runs in split(group.runs, lambda run: run.env).items()
    )
    return dict(sorted(split(results, lambda result: result.env).items()))


def ranked(results: Sequence[Result]) -> list[Result]:
    """The best first, and those without a score last."""
    return sorted(results, key=lambda result: -result.mean.value if result.mean else float("inf"))


def level_with_the_best(results: Sequence[Result]) -> list[Result]:
    """The best of one environment, and those that its seeds do not tell from it."""
    order = [result for result in ranked(results) if result.mean]
    return order[:1] + [r for r in order[1:] if not stats.differ(order[0].scores, r.scores)]


def _has_the_published_protocol(run: History) -> bool:
    variant = any(value for key, value in run.settings.items() if key.startswith("env_args"))
    return run.settings["protocol"] == "sticky" and run.settings["frame_skip"] == 4 and not variant
