"""One environment's steps, kept until they can be cut into n-step transitions."""

from typing import NamedTuple

import numpy as np

from qfleet_actors.envs.base import Outcome
from qfleet_actors.envs.observations import require_finite
from qfleet_core.data import codec
from qfleet_core.data.spec import Spec
from qfleet_core.data.transitions import ROW


class _Step(NamedTuple):
    first_frame: int  # where its observation's stack starts, counted over the buffer's whole life
    action: int
    reward: float
    terminal: bool
    last: bool  # no return may reach past it
    q_taken: float
    q_best: float


class Cut(NamedTuple):
    rows: np.ndarray
    frames: np.ndarray
    errors: list[float]  # TD errors, by the Q-values that the actor acted on


class NStepBuffer:
    def __init__(self, spec: Spec, gamma: float, n_step: int, greedy_only: bool = False) -> None:
        """With `greedy_only`, a return ends before an exploring action (Watkins 1989)."""
        self._spec = spec
        self._gamma = gamma
        self._n_step = n_step
        self._greedy_only = greedy_only
        self._steps: list[_Step] = []
        self._frames: list[np.ndarray] = []
        self._dropped = 0  # frames that came before `_frames[0]`

    def __len__(self) -> int:
        return len(self._steps)

    def begin(self, frame: np.ndarray) -> None:
        self._frames += [frame] * self._spec.stack

    def add(self, action: int, outcome: Outcome, q_taken: float, q_best: float) -> None:
        frame, _, reward, terminal, over, _ = outcome
        step = _Step(
            self._newest_stack(), action, reward, terminal, terminal or over, q_taken, q_best
        )
        self._steps.append(step)
        self._frames.append(frame)

    def cut(self, count: int) -> Cut:
        """Take the oldest steps off the buffer. A return ends early where the buffer does."""
        starts, transitions, errors = [], [], []
        for t, step in enumerate(self._steps[:count]):
            reward, discount, n = 0.0, 1.0, 0
            for later in self._steps[t : t + self._n_step]:
                if n and self._greedy_only and later.q_taken < later.q_best:
                    break
                reward += discount * later.reward
                discount *= 0.0 if later.terminal else self._gamma
                n += 1
                if later.last:
                    break
            # An episode's last observation never meets the network; its forerunner stands in.
            final = self._steps[t + n - 1]
            landing = final if final.last or t + n == len(self) else self._steps[t + n]
            errors.append(abs(reward + discount * landing.q_best - step.q_taken))
            starts.append(step.first_frame - self._dropped)
            transitions.append((0, 0, reward, discount, step.action, 0, n))

        rows, first = np.array(transitions, ROW), np.array(starts)
        stop = first + rows["steps"] + self._spec.stack
        frames = np.array(self._frames[: stop.max()])
        require_finite(frames)
        as_bytes = frames.reshape(len(frames), -1).view(np.uint8)
        data, offsets, keys = codec.encode(as_bytes, self._spec.row_bytes)
        rows["start"], rows["stop"] = offsets[keys[first]], offsets[stop]
        rows["skip"] = first - keys[first]

        del self._steps[:count]
        needed = self._steps[0].first_frame if self._steps else self._newest_stack()
        del self._frames[: needed - self._dropped]
        self._dropped = needed
        return Cut(rows, data, errors)

    def _newest_stack(self) -> int:
        return self._dropped + len(self._frames) - self._spec.stack
