"""Evaluation: whole games, true scores, full-precision weights and no noise."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from qfleet_actors import exploration
from qfleet_actors.envs.base import Outcome
from qfleet_actors.envs.batch import EnvBatch
from qfleet_actors.envs.observations import require_finite
from qfleet_actors.eval_schedule import EvalPoints, EvalSchedule, eval_envs
from qfleet_actors.inference import Inference
from qfleet_actors.scores import Evaluation, Scores
from qfleet_core.agent.network import QNetwork
from qfleet_core.data.spec import Spec
from qfleet_core.roles import Directive, Report, Weights, WeightSource
from qfleet_core.settings.config import Config


def play(
    envs: EnvBatch,
    q_values: Callable[[np.ndarray], np.ndarray],
    config: Config,
    rng: np.random.Generator,
    result: Scores,
) -> Iterator[np.ndarray]:
    """Play `eval_episodes` into `result`, yielding the Q-values before each step.

    Every episode that starts is played out, so short ones are not favoured.
    """
    playing = list(range(min(config.eval_episodes, len(envs))))
    unstarted = config.eval_episodes - len(playing)
    for i in playing:
        envs.reset(i)
    list(envs.results())
    while playing:
        observations = envs.observations[playing]
        require_finite(observations)
        q = q_values(observations)
        yield q
        actions = exploration.choose(q, [config.eval_epsilon] * len(q), rng)
        result.steps += len(playing)
        for i, action in zip(playing, actions, strict=True):
            envs.step(i, action)
        for i, outcome in envs.results():
            episode = envs.episodes[i]
            if isinstance(outcome, Outcome) and (
                outcome.over or episode.steps >= config.eval_max_steps
            ):
                result.scores.append(episode.score)
                result.infos.append(episode.info)
                result.capped += not outcome.over
                if unstarted:
                    unstarted -= 1
                    envs.reset(i)
                else:
                    playing.remove(i)


class Evaluator:
    """Evaluates the newest weights beside training, for a set share of the training steps."""

    def __init__(
        self, config: Config, spec: Spec, weights: WeightSource, rng: np.random.Generator
    ) -> None:
        self._config = config
        self._newest_weights = weights
        self._rng = rng
        self._envs = EnvBatch(config, spec, eval_envs(config), rng)
        self._q_values = Inference(QNetwork(config, spec).set_noise(False))
        self._directive = Directive()
        self._version: int | None = None  # being evaluated, or evaluated last
        self._work: Iterator[np.ndarray] | None = None
        self._schedule = EvalSchedule(config)
        self._points = EvalPoints(config)
        self._steps = 0
        self._gauges: dict[str, float] = {}
        self._evaluations: list[Evaluation] = []

    def direct(self, directive: Directive) -> None:
        self._directive = directive
        if self._config.eval_every:
            self._points.note(directive.steps, self._newest_weights)

    def step(self) -> str | None:
        if due := self._next_point() if self._config.eval_every else self._next_by_share():
            self._schedule.begun_at, weights = due
            self._version = weights.version
            self._work = self._evaluate(weights.steadiest())
        if self._work is None:
            return "schedule"
        q = next(self._work, None)
        if q is None:
            self._work = None
        else:
            self._steps += len(q)
        return None

    def _next_point(self) -> tuple[int, Weights] | None:
        if self._work is None and self._points.waiting:
            return self._points.waiting.popleft()
        return self._next_by_share() if self._work is None and self._directive.finish else None

    def _next_by_share(self) -> tuple[int, Weights] | None:
        known = self._directive
        due = known.finish or self._schedule.is_due(known, playing=self._work is not None)
        weights = self._newest_weights() if due else None
        if not weights or weights.version in (0, self._version):
            return None
        final = weights.version == known.updates
        return (known.steps, weights) if final or not known.finish else None

    def _evaluate(self, weights: Weights) -> Iterator[np.ndarray]:
        config, fleet_steps = self._config, self._schedule.begun_at
        self._q_values.load(weights)
        for confirming in (False, True):
            result = Scores()
            yield from play(self._envs, self._q_values, config, self._rng, result)
            self._gauges["score"] = result.mean
            passed = config.until_score is not None and result.mean >= config.until_score
            self._evaluations.append(
                Evaluation(result, weights, fleet_steps, passed and confirming)
            )
            if not passed:
                break
        self._schedule.note_result(result)

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)

    def report(self) -> Report:
        evaluations, self._evaluations = self._evaluations, []
        known = self._directive
        idle = self._work is None and not self._points.waiting
        done = known.finish and idle and self._version == known.updates
        return Report({"eval_steps": self._steps}, dict(self._gauges), evaluations, done)

    def close(self) -> None:
        self._envs.close()
