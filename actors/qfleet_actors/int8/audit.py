"""Whether 8-bit actions are good enough, judged by the fp32 Q-values of the same states."""

import numpy as np

# Of what the best action gains over a random one. So it is the epsilon that would cost as much.
MOST_LOST = 0.02
_NEAR_TIE = 0.01  # of the return, if the difference were lost at every step
_MEMORY = 512  # states, roughly
_FEWEST_STATES = 128  # fewer count as this many, so that one unlucky state decides nothing


class Audit:
    """Its verdict is the same at any scale of the Q-values."""

    def __init__(self, gamma: float) -> None:
        self.passes = True
        self._tie = _NEAR_TIE * (1 - gamma)
        self._lost = self._gained = self._states = 0.0

    @property
    def lost_share(self) -> float:
        return self._lost / self._gained if self._gained else 0.0

    def add(self, exact: np.ndarray, rounded: np.ndarray) -> None:
        """Both are [states, actions], with -inf for an illegal action."""
        lost, gained = value_lost(exact, rounded.argmax(1))
        lost[lost <= self._tie * np.abs(exact.max(1))] = 0
        kept = np.exp(-len(exact) / _MEMORY)
        self._lost = kept * self._lost + lost.sum()
        self._gained = kept * self._gained + gained.sum()
        self._states = kept * self._states + len(exact)
        certain = self.lost_share * min(1, self._states / _FEWEST_STATES)
        self.passes = certain <= (MOST_LOST if self.passes else MOST_LOST / 2)


def value_lost(q: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In each state: how much less than the best these actions are worth, and a random one is."""
    gaps = q.max(1, keepdims=True) - q.astype(np.float64)
    return gaps[np.arange(len(q)), actions], gaps.mean(1, where=q != -np.inf)
