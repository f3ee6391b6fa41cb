"""Curves from a run's records, and their mean over seeds."""

from collections.abc import Sequence

import numpy as np

from qfleet.results.stats import bootstrap_band

MAX_POINTS = 200
_NEARLY = 0.85


def curve(x: np.ndarray, y: np.ndarray, most: int = MAX_POINTS) -> np.ndarray:
    """[points, 2], in the order of x. A long one is thinned to means over equal stretches of x."""
    points = np.column_stack([x, y])[np.isfinite(x) & np.isfinite(y)]
    stretch = points[:, 0]
    if len(points) > most:
        stretch = np.digitize(stretch, np.histogram_bin_edges(stretch, most)[1:-1])
    # This also sorts: a run that was killed and resumed can go back a little.
    _, index, counts = np.unique(stretch, return_inverse=True, return_counts=True)
    return np.column_stack([np.bincount(index, column) / counts for column in points.T])


def band(curves: Sequence[np.ndarray], most: int = MAX_POINTS) -> np.ndarray:
    """[points, 4]: x, the mean over the curves that reach it, and its confidence interval.

    It covers what more than half of the curves reach. So one early failure does not cut it
    short, and the few runs that took longest do not speak for the rest.
    """
    drawn = [points for points in curves if len(points)]
    if not drawn:
        return np.empty((0, 4))
    grid = np.unique(np.concatenate([points[:, 0] for points in drawn]))
    values = np.array([np.interp(grid, c[:, 0], c[:, 1], np.nan, np.nan) for c in drawn])
    runs = np.isfinite(values).sum(0)
    covered = np.flatnonzero(2 * runs > len(curves))
    # Seeds end at slightly different points, and the mean would jump as each drops out.
    end_of_all = grid[runs == runs.max()][-1]
    if len(covered) and end_of_all > _NEARLY * grid[covered[-1]]:
        covered = covered[grid[covered] <= end_of_all]
    kept = covered[np.linspace(0, len(covered) - 1, min(len(covered), most), dtype=int)]
    rows = np.empty((len(kept), 4))
    reached = np.isfinite(values[:, kept])
    for present in np.unique(reached.T, axis=0):
        here = np.equal(reached.T, present).all(1)
        known = values[present][:, kept[here]]
        rows[here] = np.column_stack([grid[kept[here]], known.mean(0), bootstrap_band(known)])
    return rows


def unbroken_bands(curves: Sequence[np.ndarray], most: int = MAX_POINTS) -> list[np.ndarray]:
    """The band in pieces, so that no line bridges a stretch that too few of the curves reach."""
    spans = [points[[0, -1], 0] for points in curves if len(points)]
    breaks = [x for _, x in spans if 2 * sum(a <= x < b for a, b in spans) <= len(curves)]
    whole = band(curves, most)
    pieces = np.split(whole, whole[:, 0].searchsorted(sorted(breaks), "right"))
    return [piece for piece in pieces if len(piece)]
