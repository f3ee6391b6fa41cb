"""When to evaluate, and how much of the machine that may take. It needs no torch."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean

from qfleet_actors.scores import Scores
from qfleet_core.roles import Directive, Weights, WeightSource
from qfleet_core.settings.config import Config

_MIN_GAP_STEPS = 2000
_STALE = 10  # an evaluation is given up when the run has grown this many times as long
_REACH = 0.2  # a share of `until_score`
_LATEST_EPISODES = 6
_MAX_ENVS = 10
_MAX_WAITING_BYTES = 2**28


def eval_envs(config: Config) -> range:
    """The indices of an evaluation's environments."""
    return range(1 if config.one_env else min(config.eval_episodes, _MAX_ENVS))


def actor_envs(config: Config, actor: int) -> range:
    """Those of an actor's, which follow them."""
    first = len(eval_envs(config)) if config.eval_share and not config.one_env else 0
    first += actor * config.envs_per_actor
    return range(first, first + config.envs_per_actor)


def share_until_a_score(atari: bool, epsilon_final: float) -> float:
    """The `eval_share` of a run that lasts until an evaluation sees its score.

    Atari's games are too long to play often, but nearly greedy training games tell when to look.
    """
    return 0.05 if atari and epsilon_final <= 0.01 else 1.0


def niceness(config: Config) -> int:
    """Evaluation takes the time that training leaves, unless something waits for it."""
    return 10 if config.until_score is None and not config.eval_every else 0


def latest_score(scores: Sequence[float]) -> float | None:
    """The training score that prompts evaluations. It spans few episodes, so it lags little."""
    return fmean(list(scores)[-_LATEST_EPISODES:]) if scores else None


class EvalSchedule:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._due = _MIN_GAP_STEPS / config.eval_share
        self.begun_at = 0  # the fleet's steps when the last evaluation began

    def is_due(self, run: Directive, playing: bool) -> bool:
        """`playing` says that an evaluation is under way, which a new one would replace."""
        free = not playing or run.steps > _STALE * self.begun_at
        return free and (run.steps >= self._due or self._within_reach(run.latest_score))

    def _within_reach(self, score: float | None) -> bool:
        wanted = self._config.until_score
        return wanted is not None and score is not None and score >= wanted - _REACH * abs(wanted)

    def note_result(self, result: Scores) -> None:
        gap = result.steps / self._config.eval_share
        if result.capped:  # a policy that is stuck must not put off the next look for ever
            gap = min(gap, self.begun_at / 2)
        self._due = self.begun_at + max(_MIN_GAP_STEPS, gap)


class EvalPoints:
    """With `eval_every`: the weights of each multiple, kept until the evaluator gets to them."""

    def __init__(self, config: Config) -> None:
        self._every, self._end = config.eval_every or 1, config.steps or math.inf
        self._last: int | None = None
        self.waiting: deque[tuple[int, Weights]] = deque()

    def note(self, steps: int, weights: WeightSource) -> None:
        point = steps - steps % self._every
        # The final evaluation stands for the budget's end.
        if self._last is not None and self._last < point < self._end and (newest := weights()):
            size = sum(array.nbytes for array in newest.arrays.values())
            if len(self.waiting) * size < _MAX_WAITING_BYTES:
                self.waiting.append((point, newest))
        self._last = point
