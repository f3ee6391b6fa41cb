"""The actor: plays a batch of environments and streams what happens to the replay."""

import time
from statistics import fmean

import numpy as np

from qfleet_actors import exploration
from qfleet_actors.envs.batch import EnvBatch
from qfleet_actors.inference import actor_inference
from qfleet_actors.tape import Tape
from qfleet_core.config import Config
from qfleet_core.roles import Directive, Report, Weights
from qfleet_core.segment import Segment
from qfleet_core.spec import Spec
from qfleet_replay.protocol import MAX_MESSAGE_BYTES
from qfleet_replay.writer import Writer

_MAX_SEGMENT_SECONDS = 3.0  # of play: a slow environment sends short segments


class Actor:
    def __init__(
        self, config: Config, index: int, writer: Writer, rng: np.random.Generator
    ) -> None:
        self._config = config
        self._index = index
        self._writer = writer
        self._rng = rng
        self._envs = EnvBatch(config, config.envs_per_actor, rng)
        self._spec = self._envs.spec
        self._q_values = actor_inference(config, self._spec)
        self._tapes = [
            Tape(self._spec, config.gamma, config.n_step, config.cut_returns)
            for _ in self._envs.envs
        ]
        for i, tape in enumerate(self._tapes):
            tape.begin(self._envs.reset(i))
        self._sends_errors = config.replay == "prioritized" and config.first_priority == "td"
        # A return needs the next n - 1 rewards, and its TD error the Q-values after those.
        self._lookahead = config.n_step - 1 + self._sends_errors
        self._offered: Weights | None = None
        self._version: int | None = None
        self._next_load = 0  # in our own steps
        self._seconds_on_tape = 0.0
        self._counters = {"steps": 0, "episodes": 0}
        self._scores: list[float] = []
        self.direct(Directive())

    def offer(self, weights: Weights) -> None:
        """Safe to call from another thread."""
        self._offered = weights

    def direct(self, directive: Directive) -> None:
        self._directive = directive
        self._segment_steps = segment_steps(self._config, self._spec, directive.actors)
        self._writer.connect(directive.shards)

    def step(self) -> str | None:
        if self._directive.finish or self._budget_spent():
            if len(self._tapes[0]):
                self._send(len(self._tapes[0]), last=True)
            return "end"
        if self._offered is None and self._version is None:
            return "weights"
        if not self._segment_is_due():
            self._play()
        if self._segment_is_due():
            if not self._writer.has_credit():
                return "credit"
            self._send(len(self._tapes[0]) - self._lookahead)
        return None

    def _play(self) -> None:
        started = time.monotonic()
        if self._offered is not None and self._counters["steps"] >= self._next_load:
            weights, self._offered = self._offered, None
            self._q_values.load(weights)
            self._version = weights.version
            self._next_load = self._counters["steps"] + self._q_values.steps_between_loads
        q = self._q_values(self._envs.observations)
        actions = exploration.choose(q, self._epsilons(), self._rng)
        for i, (tape, action, values) in enumerate(
            zip(self._tapes, actions, q.tolist(), strict=True)
        ):
            outcome = self._envs.step(i, action)
            tape.add(action, outcome, values[action], max(values))
            if outcome.over:
                self._scores.append(self._envs.scores[i])
                self._counters["episodes"] += 1
                tape.begin(self._envs.reset(i))
        self._counters["steps"] += len(actions)
        self._seconds_on_tape += time.monotonic() - started

    def _segment_is_due(self) -> bool:
        ready = len(self._tapes[0]) - self._lookahead
        # In one process nothing may depend on the clock, or a seed would not repeat.
        old = self._seconds_on_tape > _MAX_SEGMENT_SECONDS and not self._config.in_process
        return ready >= self._segment_steps or (old and ready > 0)

    def _send(self, steps: int, last: bool = False) -> None:
        cuts = [tape.cut(steps) for tape in self._tapes]
        segment = Segment.join([(cut.rows, cut.frames) for cut in cuts])
        errors = np.concatenate([cut.errors for cut in cuts]) if self._sends_errors else None
        self._writer.send(segment, errors, last=last)
        self._seconds_on_tape = 0.0

    def _fleet_total(self, counter: str) -> int:
        """The coordinator's total, plus what the fleet has done since if it kept our pace."""
        known = self._directive
        since = self._counters[counter] - known.counted.get(counter, 0)
        return getattr(known, counter) + since * known.actors

    def _budget_spent(self) -> bool:
        budgets = (("steps", self._config.steps), ("episodes", self._config.episodes))
        return any(limit and self._fleet_total(counter) >= limit for counter, limit in budgets)

    def _epsilons(self) -> list[float]:
        actors = max(self._directive.actors, self._index + 1)
        return exploration.epsilons(self._config, self._index, actors, self._fleet_total("steps"))

    def wait(self, seconds: float) -> None:
        self._writer.wait(seconds)

    def report(self) -> Report:
        gauges = {"epsilon": fmean(self._epsilons())}
        gauges["unsent"] = len(self._tapes) * len(self._tapes[0])
        if self._version is not None:
            gauges["weight_lag"] = max(0, self._directive.updates - self._version)
        scores, self._scores = self._scores, []
        done = self._directive.finish and not gauges["unsent"] and self._writer.delivered()
        return Report(dict(self._counters), gauges, scores, done)

    def close(self) -> None:
        self._writer.close()
        self._envs.close()


def segment_steps(config: Config, spec: Spec, actors: int) -> int:
    """Long segments cost less to send and store; short ones reach the learner sooner."""
    if config.segment_steps:
        wanted = config.segment_steps
    elif config.in_process and config.envs_per_actor == 1:
        wanted = 1  # the textbook loop
    else:
        envs = actors * config.envs_per_actor
        # Each stacked segment repeats a few frames and adds a key frame, so it pays to be longer.
        wanted = 64 if spec.stack > 1 else min(32, 256 // envs)
        wanted = min(wanted, config.capacity // (8 * envs))
    fits = MAX_MESSAGE_BYTES // (4 * config.envs_per_actor * (spec.frame_bytes + 32))
    return max(1, min(wanted, fits))
