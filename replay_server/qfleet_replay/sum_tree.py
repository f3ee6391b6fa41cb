"""Drawing in proportion to mass, in logarithmic time."""

import numpy as np

from qfleet_core.kernels.compiling import compiled


class SumTree:
    """Each node is recomputed from its children, in float64, so sums never drift."""

    def __init__(self, size: int) -> None:
        self._first_leaf = 1 << (size - 1).bit_length()
        self._nodes = np.zeros(2 * self._first_leaf)
        self.masses = self._nodes[self._first_leaf : self._first_leaf + size]  # to read only

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    def set(self, slots: np.ndarray, masses: np.ndarray) -> None:
        _set(self._nodes, slots + self._first_leaf, masses)

    def find(self, points: np.ndarray) -> np.ndarray:
        """The slots in whose mass these points of [0, total] fall. None is empty."""
        return _find(self._nodes, points.copy()) - self._first_leaf


# Both go through the tree a level at a time, so that the batch's cache misses overlap.


@compiled
def _set(nodes: np.ndarray, at: np.ndarray, masses: np.ndarray) -> None:
    for i in range(len(at)):
        nodes[at[i]] = masses[i]
    while len(at) and at[0] > 1:
        for i in range(len(at)):
            at[i] >>= 1
            nodes[at[i]] = nodes[2 * at[i]] + nodes[2 * at[i] + 1]


@compiled
def _find(nodes: np.ndarray, points: np.ndarray) -> np.ndarray:
    at = np.ones(len(points), np.int64)
    while len(at) and at[0] < len(nodes) // 2:
        for i in range(len(at)):
            left = nodes[2 * at[i]]
            # Rounding can leave a point just past the last mass: never step into an empty branch.
            go_right = (points[i] >= left) & (nodes[2 * at[i] + 1] > 0)
            points[i] -= left * go_right
            at[i] = 2 * at[i] + go_right
    return at
