"""The learner: draws from the replay, updates, returns priorities and publishes weights."""

import time
from collections.abc import Callable

import numpy as np
import torch

from qfleet_core.data.spec import Spec
from qfleet_core.roles import Directive, Report, Timing, Weights
from qfleet_core.settings.config import Config
from qfleet_learner.allocator import keep_freed_memory
from qfleet_learner.calibration import Calibration
from qfleet_learner.checkpoint import Checkpoint
from qfleet_learner.checkpointer import Checkpointer
from qfleet_learner.cuda_engine import CudaEngine
from qfleet_learner.divergence import diverged
from qfleet_learner.engine import Engine, UpdateResult
from qfleet_learner.prefetcher import Prefetcher, batches_per_draw
from qfleet_learner.probe import Probe
from qfleet_learner.publisher import Publisher
from qfleet_learner.update import DQN
from qfleet_replay.reader import Reader


class Learner:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        reader: Reader,
        publish: Callable[[Weights], None],
        timing: Timing,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        keep_freed_memory()
        self._config = config
        self._reader = reader
        self._prefetcher = Prefetcher(config, spec, reader)
        self._dqn = DQN(config, spec, torch.device(config.device))
        self._probe = Probe(self._dqn.online)
        self._checkpointer = Checkpointer(self._dqn, self._probe)
        if checkpoint:
            self._checkpointer.restore(checkpoint)
        self._calibration = Calibration(self._dqn, spec)
        self._engine = _make_engine(
            self._dqn, spec, checkpoint.updates if checkpoint else 0, timing
        )
        self._publisher = Publisher(config, publish, timing.clock)
        self._publisher.publish(self._dqn.weights(self.updates))
        self._directive = Directive()
        self._loss_sum, self._loss_count = 0.0, 0  # since the last report
        self._gauges: dict[str, float] = {}
        self._done = False

    @property
    def updates(self) -> int:
        return self._engine.updates

    def direct(self, directive: Directive) -> None:
        self._reader.connect(directive.shards)
        self._prefetcher.actors = directive.playing
        self._prefetcher.count_from(directive.ratio_origin)
        if directive.settle and not self._directive.settle:
            self._reader.refresh()  # the actors' last segments count too
        self._directive = directive

    def step(self) -> str | None:
        if self._done or (self._directive.finish and not self._directive.settle):
            return self._finish()
        if self._probe.states is None:
            return self._warm_up()
        updates = self.updates - self._directive.ratio_origin.updates
        draw = self._prefetcher.next(updates * self._config.batch_size)
        reason = None if draw else self._prefetcher.waiting_for()
        if draw:
            self._shorten_horizon(draw.rows)
            self._calibration.follow(draw, self.updates)
            self._hand_back(self._engine.learn(draw, self._beta()))
            self._probe.measure()
        elif reason == "actors":
            self._hand_back(self._engine.finish())
            if self._directive.finish:
                return self._finish()
        self._publisher.publish_if_due(self._engine)
        self._checkpointer.take(self.updates)
        return reason

    def _warm_up(self) -> str | None:
        """Once the replay is warm, a first draw fits the input layer and becomes the probe."""
        if draw := self._prefetcher.first_look():
            self._probe.keep(self._calibration.start(draw))
            return None
        if self._directive.finish and self._reader.complete and not self._prefetcher.warm:
            return self._finish()
        self._checkpointer.take(self.updates)
        return self._prefetcher.waiting_for()

    def _shorten_horizon(self, rows: np.ndarray) -> None:
        """The horizon grows geometrically (Schwarzer et al. 2023).

        It is done here, to the bootstrap alone, so that the replay holds nothing that goes stale.
        """
        config = self._config
        done = self._reader.inserts / config.gamma_steps
        if config.gamma_start is not None and done < 1:
            gamma = 1 - (1 - config.gamma_start) ** (1 - done) * (1 - config.gamma) ** done
            rows["discount"] = np.minimum(rows["discount"], gamma ** rows["steps"])

    def _beta(self) -> float:
        config = self._config
        risen = min(1, self._reader.inserts / config.beta_steps) if config.beta_steps else 0
        return config.beta + risen * (1 - config.beta)

    def _hand_back(self, results: list[UpdateResult]) -> None:
        for draw, losses, priorities in results:
            if not (np.isfinite(losses).all() and np.isfinite(priorities).all()):
                raise diverged("The loss is", self.updates)
            self._loss_sum += float(losses.sum())
            self._loss_count += len(losses)
            if self._config.replay == "prioritized":
                self._reader.reprioritize(draw, np.abs(priorities))

    def _finish(self) -> str:
        if not self._done:
            self._hand_back(self._engine.finish())
            self._publisher.publish(self._dqn.weights(self.updates))
            self._probe.measure(now=True)
            self._checkpointer.take(self.updates, now=True)
            self._done = True
        return "end"

    def wait(self, seconds: float) -> None:
        if self._done:
            time.sleep(seconds)
        else:
            self._reader.wait(seconds)

    def report(self) -> Report:
        if self._loss_count:
            self._gauges["loss"] = self._loss_sum / self._loss_count
            self._loss_sum, self._loss_count = 0.0, 0
        samples = self._directive.ratio_origin.samples_by(self.updates, self._config.batch_size)
        counters = {"updates": self.updates, "samples": samples}
        gauges = self._gauges | self._probe.gauges
        return Report(counters, gauges, self._checkpointer.collect(), self._done)

    def close(self) -> None:
        self._reader.close()


def _make_engine(dqn: DQN, spec: Spec, updates: int, timing: Timing) -> Engine:
    if dqn.config.device == "cpu":
        return Engine(dqn, spec, updates)
    batches, threads = batches_per_draw(dqn.config, spec), dqn.config.learner_threads or 1
    return CudaEngine(dqn, spec, updates, batches, threads, timing.polls)
