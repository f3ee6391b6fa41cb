"""Curves from a run's records, and their mean over seeds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qfleet.results.scores import confidence_interval

MAX_POINTS = 200


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def curve(records: Sequence[dict[str, Any]], x: str, y: str) -> np.ndarray:
    """[points, 2], in the order of x. A long one is thinned to means over equal stretches of x."""
    pairs = [(r[x], r[y]) for r in records if is_number(r.get(y)) and is_number(r.get(x))]
    points = np.array(pairs, float).reshape(-1, 2)
    stretch = points[:, 0]
    if len(points) > MAX_POINTS:
        stretch = np.digitize(stretch, np.histogram_bin_edges(stretch, MAX_POINTS)[1:-1])
    # This also sorts: a run that was killed and resumed can go back a little.
    _, index, counts = np.unique(stretch, return_inverse=True, return_counts=True)
    return np.column_stack([np.bincount(index, column) / counts for column in points.T])


def band(curves: Sequence[np.ndarray]) -> np.ndarray:
    """[points, 4]: x, the mean over the curves that reach it, and its confidence interval.

    It covers what more than half of the curves reach. So one early failure does not cut it
    short, and the few runs that took longest do not speak for the rest.
    """
    drawn = [points for points in curves if len(points)]
    if not drawn:
        return np.empty((0, 4))
    grid = np.unique(np.concatenate([points[:, 0] for points in drawn]))
    values = np.array([np.interp(grid, c[:, 0], c[:, 1], np.nan, np.nan) for c in drawn]).T
    covered = np.flatnonzero(2 * np.isfinite(values).sum(1) > len(curves))
    rows = []
    for i in covered[np.linspace(0, len(covered) - 1, min(len(covered), MAX_POINTS), dtype=int)]:
        known = values[i][np.isfinite(values[i])]
        rows.append((grid[i], known.mean(), *confidence_interval(known)))
    return np.array(rows).reshape(-1, 4)


def unbroken_bands(curves: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The band in pieces, so that no line bridges a stretch that too few of the curves reach."""
    spans = [points[[0, -1], 0] for points in curves if len(points)]
    breaks = [x for _, x in spans if 2 * sum(a <= x < b for a, b in spans) <= len(curves)]
    whole = band(curves)
    pieces = np.split(whole, whole[:, 0].searchsorted(sorted(breaks), "right"))
    return [piece for piece in pieces if len(piece)]
