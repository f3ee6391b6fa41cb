"""Scores that compare across seeds and games (Agarwal et al. 2021)."""

import csv
import functools
from collections.abc import Sequence
from importlib import resources

import numpy as np

_RESAMPLES = 2000


def confidence_interval(values: np.ndarray) -> np.ndarray:
    """The 95% percentile bootstrap interval of the mean: [low, high]."""
    picks = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    return np.percentile(values[picks].mean(1), [2.5, 97.5])


def interquartile_mean(games: Sequence[Sequence[float]]) -> float:
    """The mean of the middle half of all runs. Each game weighs the same, whatever its seeds."""
    scores = np.concatenate(games)
    weights = np.concatenate([np.full(len(runs), 1 / len(runs) / len(games)) for runs in games])
    order = scores.argsort()
    edges = np.concatenate([[0], weights[order].cumsum()]).clip(0.25, 0.75)
    return float(np.average(scores[order], weights=np.diff(edges)))


def human_normalised(game: str, score: float) -> float:
    """0 for random play and 1 for the human player."""
    random, human = baselines()[game]
    return (score - random) / (human - random)


@functools.cache
def baselines() -> dict[str, tuple[float, float]]:
    """The random and the human score of the 57 usual Atari games."""
    lines = resources.files("qfleet.results").joinpath("atari57.csv").read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return {row["game"]: (float(row["random"]), float(row["human"])) for row in rows}
