"""Means over seeds and games, with 95% intervals (Agarwal et al. 2021)."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLES = 2000


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # a single run gives no interval
    high: float | None = None


def mean(scores: Sequence[float]) -> Estimate:
    """With Student's t interval. A bootstrap's is far too narrow for a handful of seeds."""
    centre = float(np.mean(scores))
    if len(scores) < 2:
        return Estimate(centre)
    half = _t_quantile(len(scores) - 1) * math.sqrt(_variance_of_the_mean(scores))
    return Estimate(centre, centre - half, centre + half)


def differ(a: Sequence[float], b: Sequence[float]) -> bool:
    """Whether Welch's two-sided t-test tells the means apart at the 5% level."""
    if min(len(a), len(b)) < 2:
        return False
    gap = abs(float(np.mean(a) - np.mean(b)))
    of_a, of_b = _variance_of_the_mean(a), _variance_of_the_mean(b)
    if not of_a + of_b:
        return gap > 0
    share = of_a / (of_a + of_b)
    freedom = 1 / (share**2 / (len(a) - 1) + (1 - share) ** 2 / (len(b) - 1))
    return gap > _t_quantile(freedom) * math.sqrt(of_a + of_b)


def _variance_of_the_mean(scores: Sequence[float]) -> float:
    return float(np.var(scores, ddof=1)) / len(scores)


@functools.cache
def _t_quantile(freedom: float) -> float:
    """At 97.5%, without SciPy: the angle atan(t / sqrt(n)) has the density cos ** (n - 1)."""
    angles = np.linspace(0, math.pi / 2, 10_001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, angles[1:]))


def bootstrap_band(values: np.ndarray) -> np.ndarray:
    """[runs, points] -> [points, 2]: the percentile bootstrap interval of each point's mean."""
    runs = len(values)
    draws = np.random.default_rng(0).multinomial(runs, np.full(runs, 1 / runs), _RESAMPLES)
    means = np.sort(values.T @ draws.T) / runs  # faster than np.percentile
    return means[:, [_RESAMPLES // 40, -1 - _RESAMPLES // 40]]


def stratified_resamples(games: Sequence[Sequence[float]], seed: int) -> list[np.ndarray]:
    """For each game [resamples, runs]: its runs, drawn again with replacement."""
    rng = np.random.default_rng(seed)
    return [rng.choice(np.asarray(runs), (_RESAMPLES, len(runs))) for runs in games]


def percentile_interval(resampled: np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return float(low), float(high)


def interquartile_mean(games: Sequence[np.ndarray]) -> np.ndarray:
    """Each game is [..., runs], and weighs the same whatever its seeds.

    Only runs that lie wholly outside the middle half are dropped, as in `scipy.stats.trim_mean`.
    """
    scores = np.concatenate(games, axis=-1)
    counts = [runs.shape[-1] for runs in games]
    order = scores.argsort()
    weights = np.repeat(1 / np.array(counts) / len(games), counts)[order]
    upper = weights.cumsum(-1)
    middle = (upper > 0.25 + 1e-9) & (upper - weights < 0.75 - 1e-9)
    return np.average(np.take_along_axis(scores, order, -1), -1, weights * middle)
