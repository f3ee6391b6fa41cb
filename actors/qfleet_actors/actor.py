"""The actor: plays a batch of environments and streams what happens to the replay."""

from collections import deque
from statistics import fmean

import numpy as np

from qfleet_actors import exploration
from qfleet_actors.acting import actor_inference
from qfleet_actors.envs.batch import EnvBatch
from qfleet_actors.nstep_buffer import NStepBuffer
from qfleet_core.data.spec import Spec
from qfleet_core.data.transitions import Transitions
from qfleet_core.roles import Directive, Report, Timing, Weights, WeightSource
from qfleet_core.settings.config import Config
from qfleet_replay.protocol import MAX_MESSAGE_BYTES, insert_bytes
from qfleet_replay.writer import Writer

_MAX_SEGMENT_SECONDS = 3.0  # of play: a slow environment sends short segments
_MAX_SCORES = 1000  # kept for a report


class Actor:
    def __init__(
        self,
        config: Config,
        weights: WeightSource,
        writer: Writer,
        rng: np.random.Generator,
        timing: Timing,
    ) -> None:
        self._config = config
        self._newest_weights = weights
        self._writer = writer
        self._rng = rng
        self._clock = timing.clock
        self._envs = EnvBatch(config, config.envs_per_actor, rng)
        self._spec = self._envs.spec
        self._q_values = actor_inference(config, self._spec)
        self._buffers = [
            NStepBuffer(self._spec, config.gamma, config.n_step, config.cut_returns)
            for _ in self._envs.envs
        ]
        for i, buffer in enumerate(self._buffers):
            buffer.begin(self._envs.reset(i))
        self._sends_errors = config.replay == "prioritized" and config.first_priority == "td"
        # A return needs the next n - 1 rewards, and its TD error the Q-values after those.
        self._lookahead = config.n_step - 1 + self._sends_errors
        self._weights: Weights | None = None
        self._next_load = 0  # in our own steps
        self._seconds_buffered = 0.0
        self._counters = {"steps": 0, "episodes": 0}
        self._scores: deque[float] = deque(maxlen=_MAX_SCORES)
        self.direct(Directive())

    def direct(self, directive: Directive) -> None:
        self._directive = directive
        self._segment_steps = segment_steps(self._config, self._spec, directive.playing)
        self._writer.connect(directive.shards)

    def step(self) -> str | None:
        if self._directive.finish or self._budget_spent():
            if len(self._buffers[0]):
                self._send(len(self._buffers[0]), last=True)
            return "end"
        if self._weights is None and self._newest_weights() is None:
            return "weights"
        if not self._segment_is_due():
            self._play()
        if self._segment_is_due():
            if not self._writer.has_credit():
                return "credit"
            self._send(len(self._buffers[0]) - self._lookahead)
        return None

    def _play(self) -> None:
        started = self._clock()
        if self._counters["steps"] >= self._next_load:
            self._load(self._newest_weights())
        q = self._q_values(self._envs.observations)
        actions = exploration.choose(q, self._epsilons(), self._rng)
        for i, (buffer, action, values) in enumerate(
            zip(self._buffers, actions, q.tolist(), strict=True)
        ):
            outcome = self._envs.step(i, action)
            buffer.add(action, outcome, values[action], max(values))
            if outcome.over:
                self._scores.append(self._envs.scores[i])
                self._counters["episodes"] += 1
                buffer.begin(self._envs.reset(i))
        self._counters["steps"] += len(actions)
        self._seconds_buffered += self._clock() - started

    def _load(self, weights: Weights | None) -> None:
        if weights and weights is not self._weights:
            self._weights = weights
            self._q_values.load(weights)
            self._next_load = self._counters["steps"] + self._q_values.steps_between_loads

    def _segment_is_due(self) -> bool:
        ready = len(self._buffers[0]) - self._lookahead
        old = self._seconds_buffered > _MAX_SEGMENT_SECONDS
        return ready >= self._segment_steps or (old and ready > 0)

    def _send(self, steps: int, last: bool = False) -> None:
        cuts = [buffer.cut(steps) for buffer in self._buffers]
        segment = Transitions.join([(cut.rows, cut.frames) for cut in cuts])
        errors = np.concatenate([cut.errors for cut in cuts]) if self._sends_errors else None
        self._writer.send(segment, errors, last=last)
        self._seconds_buffered = 0.0

    def _fleet_total(self, counter: str) -> int:
        """The coordinator's total, plus what the fleet has done since if it kept our pace."""
        known = self._directive
        since = self._counters[counter] - known.counted.get(counter, 0)
        return getattr(known, counter) + since * known.playing

    def _budget_spent(self) -> bool:
        budgets = (("steps", self._config.steps), ("episodes", self._config.episodes))
        return any(limit and self._fleet_total(counter) >= limit for counter, limit in budgets)

    def _epsilons(self) -> list[float]:
        rank, actors = self._directive.rank, self._directive.actors
        steps = self._fleet_total("steps")
        return exploration.epsilons(self._config, rank, max(actors, rank + 1), steps)

    def wait(self, seconds: float) -> None:
        self._writer.wait(seconds)

    def report(self) -> Report:
        gauges = {"epsilon": fmean(self._epsilons())}
        gauges["unsent"] = len(self._buffers) * len(self._buffers[0])
        if self._weights:
            gauges["weight_lag"] = max(0, self._directive.updates - self._weights.version)
        scores = list(self._scores)
        self._scores.clear()
        done = self._directive.finish and not gauges["unsent"] and self._writer.delivered()
        return Report(dict(self._counters), gauges, scores, done)

    def close(self) -> None:
        self._writer.close()
        self._envs.close()


def segment_steps(config: Config, spec: Spec, actors: int) -> int:
    """Long segments cost less to send and store; short ones reach the learner sooner."""
    if config.segment_steps:
        wanted = config.segment_steps
    else:
        envs = actors * config.envs_per_actor
        # Each stacked segment repeats a few frames and adds a key frame, so it pays to be longer.
        wanted = 64 if spec.stack > 1 else min(32, 256 // envs)
        wanted = min(wanted, config.capacity // (8 * envs))
    while wanted > 1 and insert_bytes(config, spec, wanted) > MAX_MESSAGE_BYTES:
        wanted //= 2
    return max(1, wanted)
