"""The textbook gridworld: walk to the far corner of a 10 x 10 grid."""

from typing import Any

import gymnasium
import numpy as np

SIZE = 10
GOAL = (SIZE - 1, SIZE - 1)
MOVES = ((0, -1), (0, 1), (-1, 0), (1, 0))  # up, down, left, right
STARTS = [(x, y) for x in range(SIZE) for y in range(SIZE) if (x, y) != GOAL]
EPISODE_STEPS = 20


def move(cell: tuple[int, int], action: int) -> tuple[int, int]:
    dx, dy = MOVES[action]
    return min(max(cell[0] + dx, 0), SIZE - 1), min(max(cell[1] + dy, 0), SIZE - 1)


def observe(cell: tuple[int, int]) -> np.ndarray:
    return np.array(cell, np.float32) / (SIZE - 1)


class Gridworld(gymnasium.Env):
    def __init__(self) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 1, (2,))
        self.action_space = gymnasium.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._cell = STARTS[self.np_random.integers(len(STARTS))]
        self._steps = 0
        return observe(self._cell), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._cell = move(self._cell, action)
        self._steps += 1
        arrived = self._cell == GOAL
        return observe(self._cell), float(arrived), arrived, self._steps >= EPISODE_STEPS, {}
