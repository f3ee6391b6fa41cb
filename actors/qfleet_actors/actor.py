"""The actor: plays a batch of environments and streams what happens to the replay."""

import copy
from collections import deque
from statistics import fmean

import numpy as np

from qfleet_actors import exploration
from qfleet_actors.acting import actor_inference
from qfleet_actors.envs.base import Outcome
from qfleet_actors.envs.batch import EnvBatch
from qfleet_actors.eval_schedule import actor_envs
from qfleet_actors.nstep_buffer import NStepBuffer
from qfleet_actors.scores import Episode
from qfleet_actors.seen import Seen
from qfleet_core.data.spec import Spec
from qfleet_core.data.transitions import Transitions
from qfleet_core.roles import Directive, Report, Timing, Weights, WeightSource
from qfleet_core.settings.config import Config
from qfleet_replay.protocol import MAX_MESSAGE_BYTES, insert_bytes
from qfleet_replay.writer import Writer

_MAX_SEGMENT_SECONDS = 3.0  # of play: a slow environment sends short segments
_MAX_EPISODES = 1000  # kept for a report


class Actor:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        index: int,
        weights: WeightSource,
        writer: Writer,
        rng: np.random.Generator,
        timing: Timing,
    ) -> None:
        self._config = config
        self._newest_weights = weights
        self._writer = writer
        self._rng = rng
        self._timing = timing
        self._spec = spec
        self._envs = EnvBatch(config, spec, actor_envs(config, index), rng)
        self._q_values = actor_inference(config, spec)
        self._buffers = [
            NStepBuffer(spec, config.gamma, config.n_step, config.cut_returns)
            for _ in range(len(self._envs))
        ]
        self._idle: list[int] = []  # the environments that wait for an action
        self._chosen: dict[int, tuple[int, float, float]] = {}  # an action, its Q-value, the best
        for i in range(len(self._envs)):
            self._envs.reset(i)
        self._collect(everyone=True)
        self._seen = Seen()
        self._first_observation = self._envs.observations[0].copy()
        self._sends_errors = config.replay == "prioritized" and config.first_priority == "td"
        # A return needs the next n - 1 rewards, and its TD error the Q-values after those.
        self._lookahead = config.n_step - 1 + self._sends_errors
        self._weights: Weights | None = None
        self._next_load = 0  # in our own steps
        self._seconds_buffered = 0.0
        self._counters = {"steps": 0, "episodes": 0}
        self._episodes: deque[Episode] = deque(maxlen=_MAX_EPISODES)
        self._unsent = 0
        self.direct(Directive())

    def direct(self, directive: Directive) -> None:
        self._directive = directive
        self._segment_steps = segment_steps(self._config, self._spec, directive.playing)
        self._writer.connect(directive.shards)

    def step(self) -> str | None:
        if self._directive.finish or self._budget_spent():
            if self._unsent:
                self._send(keep=0, last=True)
            return "end"
        if self._weights is None and self._newest_weights() is None:
            return "weights"
        if not self._segment_is_due():
            self._play()
        if self._segment_is_due():
            if not self._writer.has_credit():
                return "credit"
            self._send(keep=self._lookahead)
        return None

    def _play(self) -> None:
        started = self._timing.clock()
        if self._counters["steps"] >= self._next_load:
            self._load(self._newest_weights())
        q = self._q_values(self._envs.observations)
        actions, values = exploration.choose(q, self._epsilons(), self._rng), q.tolist()
        for i in self._idle:
            self._chosen[i] = actions[i], values[i][actions[i]], max(values[i])
            self._envs.step(i, actions[i])
        self._collect(everyone=not self._timing.polls)
        if not self._seen.observations_vary:
            varied = (self._envs.observations != self._first_observation).any()
            self._seen.observations_vary = bool(varied)
        self._seconds_buffered += self._timing.clock() - started

    def _collect(self, everyone: bool) -> None:
        self._idle = []
        for i, outcome in self._envs.results(everyone):
            if not isinstance(outcome, Outcome):
                self._buffers[i].begin(outcome)
                self._idle.append(i)
                continue
            action, q_taken, q_best = self._chosen[i]
            self._buffers[i].add(action, outcome, q_taken, q_best)
            self._seen.reward(outcome.reward if outcome.score else 0)  # a penalty is no reward
            self._counters["steps"] += 1
            self._unsent += 1
            if outcome.over:
                self._episodes.append(self._envs.episodes[i])
                self._seen.episode(self._envs.episodes[i].steps, outcome.terminal)
                self._counters["episodes"] += 1
                self._envs.reset(i)
            else:
                self._idle.append(i)

    def _load(self, weights: Weights | None) -> None:
        if weights and weights is not self._weights:
            self._weights = weights
            self._q_values.load(weights.newest())
            self._next_load = self._counters["steps"] + self._q_values.steps_between_loads

    def _segment_is_due(self) -> bool:
        ready = self._unsent / len(self._buffers) - self._lookahead
        old = self._seconds_buffered > _MAX_SEGMENT_SECONDS
        return ready >= self._segment_steps or (old and ready > 0)

    def _send(self, keep: int, last: bool = False) -> None:
        """All but each environment's newest `keep` steps."""
        cuts = [buffer.cut(len(buffer) - keep) for buffer in self._buffers if len(buffer) > keep]
        segment = Transitions.join([(cut.rows, cut.frames) for cut in cuts])
        errors = np.concatenate([cut.errors for cut in cuts]) if self._sends_errors else None
        if errors is not None and self._config.scale_rewards and self._weights:
            errors /= self._weights.arrays["head.unit"]  # as the learner's priorities are
        self._writer.send(segment, errors, last=last)
        self._unsent -= len(segment)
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
        gauges["unsent"] = self._unsent
        if self._weights:
            gauges["weight_lag"] = max(0, self._directive.updates - self._weights.version)
        events = [*self._episodes, *self._q_values.events, copy.copy(self._seen)]
        self._episodes.clear()
        self._q_values.events.clear()
        done = self._directive.finish and not self._unsent and self._writer.delivered()
        if done and self._config.one_env:
            self._envs.close()  # the evaluator needs it next
        return Report(dict(self._counters), gauges, events, done)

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
        wanted = 64 if spec.stack > 1 and spec.has_images else min(32, 256 // envs)
        wanted = min(wanted, config.capacity // (8 * envs))
    while wanted > 1 and insert_bytes(config, spec, wanted) > MAX_MESSAGE_BYTES:
        wanted //= 2
    return max(1, wanted)
