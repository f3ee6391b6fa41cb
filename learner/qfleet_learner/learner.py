"""The learner: draws from the replay, updates, returns priorities and publishes weights."""

import time
from collections.abc import Callable

import numpy as np
import torch

from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.roles import Directive, Report, Weights
from qfleet_core.settings.config import Config
from qfleet_learner.allocator import keep_freed_memory
from qfleet_learner.checkpoint import Checkpoint
from qfleet_learner.cuda_engine import CudaEngine
from qfleet_learner.engine import Engine, UpdateResult
from qfleet_learner.prefetcher import Prefetcher, batches_per_draw
from qfleet_learner.update import DQN
from qfleet_replay.draw import Draw
from qfleet_replay.reader import Reader

_PROBE_BYTES = 2**20
_PROBE_SECONDS = 2.0
# Of this thread's time, at most. Beside a GPU it has time to spare.
_BROADCAST_SHARE = {"cpu": 0.02, "cuda": 0.05}


class Learner:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        reader: Reader,
        publish: Callable[[Weights], None],
        checkpoint: Checkpoint | None = None,
    ) -> None:
        keep_freed_memory()
        self._config = config
        self._spec = spec
        self._reader = reader
        self._publish = publish
        self._prefetcher = Prefetcher(config, spec, reader)
        self._dqn = DQN(config, spec, torch.device(config.device))
        self._probe: torch.Tensor | None = None  # the fixed states whose mean max Q is logged
        updates = self._restore(checkpoint) if checkpoint else 0
        if config.device == "cuda":
            batches, threads = batches_per_draw(config, spec), config.learner_threads or 1
            self._engine: Engine = CudaEngine(self._dqn, spec, updates, batches, threads)
        else:
            self._engine = Engine(self._dqn, spec, updates)
        self._directive = Directive()
        self._losses: list[float] = []
        self._gauges: dict[str, float] = {}
        self._done = False
        self._saved_at, self._probed_at = time.monotonic(), 0.0
        self._saved_updates: int | None = None
        self._next_broadcast = 0.0
        self._broadcast(self._dqn.online.weights(self.updates))

    @property
    def updates(self) -> int:
        return self._engine.updates

    def direct(self, directive: Directive) -> None:
        self._reader.connect(directive.shards)
        self._prefetcher.actors = directive.playing
        if directive.settle and not self._directive.settle:
            self._reader.refresh()  # the actors' last segments count too
        self._directive = directive

    def step(self) -> str | None:
        if self._done or (self._directive.finish and not self._directive.settle):
            return self._finish()
        if self._probe is None:
            return self._warm_up()
        draw = self._prefetcher.next(self.updates * self._config.batch_size)
        reason = None if draw else self._prefetcher.waiting_for()
        if draw:
            self._hand_back(self._engine.learn(draw, self._beta()))
        elif reason == "actors":
            self._hand_back(self._engine.finish())
            if self._directive.finish:
                return self._finish()
        self._broadcast_if_due()
        return reason

    def _warm_up(self) -> str | None:
        """When the replay is warm, draw the probe states and fit the input layer to them."""
        if draw := self._prefetcher.first_look():
            self._take_probe(draw)
            return None
        if self._directive.finish and self._reader.complete and not self._prefetcher.warm:
            return self._finish()
        return self._prefetcher.waiting_for()

    def _take_probe(self, draw: Draw) -> None:
        states = np.empty((2, len(draw), *self._spec.shape), self._spec.dtype)
        draw.decode(self._spec, 0, *states)
        seen = torch.from_numpy(states[0]).to(self._dqn.device)
        self._probe = seen[: max(16, _PROBE_BYTES // self._spec.observation_bytes)].clone()
        if self._config.normalize:
            self._dqn.online.input.fit(seen)
            self._dqn.sync_target()

    def _beta(self) -> float:
        config = self._config
        risen = min(1, self._reader.inserts / config.beta_steps) if config.beta_steps else 0
        return config.beta + risen * (1 - config.beta)

    def _hand_back(self, results: list[UpdateResult]) -> None:
        for draw, losses, priorities in results:
            if not (np.isfinite(losses).all() and np.isfinite(priorities).all()):
                raise self._diverged("The loss is")
            self._losses += losses.tolist()
            if self._config.replay == "prioritized":
                self._reader.reprioritize(draw, np.abs(priorities))

    def _diverged(self, subject: str) -> QfleetError:
        return QfleetError(
            f"{subject} NaN or infinite by update {self.updates:,}. "
            "Lower lr, set max_grad_norm or scale the rewards."
        )

    def _broadcast_if_due(self) -> None:
        now = time.monotonic()
        due = self.updates - self._broadcast_updates >= self._config.broadcast_every
        affordable = self._config.in_process or now >= self._next_broadcast
        if due and affordable and (weights := self._engine.weights_soon()):
            self._broadcast(weights)
            pause = (time.monotonic() - now) / _BROADCAST_SHARE[self._config.device]
            self._next_broadcast = now + min(1, pause)

    def _broadcast(self, weights: Weights) -> None:
        self._publish(weights)
        self._broadcast_updates = weights.version

    def _finish(self) -> str:
        if not self._done:
            self._hand_back(self._engine.finish())
            self._broadcast(self._dqn.online.weights(self.updates))
            self._done = True
        return "end"

    def wait(self, seconds: float) -> None:
        if self._done:
            time.sleep(seconds)
        else:
            self._reader.wait(seconds)

    def report(self) -> Report:
        now = time.monotonic()
        if self._losses:
            self._gauges["loss"] = float(np.mean(self._losses))
            self._losses.clear()
        events = []
        due = self._done or now - self._saved_at >= self._config.checkpoint_every
        if due and self._saved_updates != self.updates:
            events.append(self._checkpoint())
            self._saved_at, self._saved_updates = now, self.updates
        if self._probe is not None and (events or now >= self._probed_at + _PROBE_SECONDS):
            self._gauges["mean_max_q"] = self._mean_max_q(self._probe)
            self._probed_at = now + min(10, 100 * (time.monotonic() - now))  # 1% of the time
        counters = {"updates": self.updates, "samples": self.updates * self._config.batch_size}
        return Report(counters, dict(self._gauges), events, self._done)

    @torch.no_grad()
    def _mean_max_q(self, states: torch.Tensor) -> float:
        # Measuring must not change the run: no noise is drawn and no running statistic moves.
        network = self._dqn.online.set_noise(False).eval()
        mean = float(network(states).amax(1).mean())
        network.set_noise(True).train()
        return mean

    def _checkpoint(self) -> Checkpoint:
        state = self._dqn.state() | ({} if self._probe is None else {"probe": self._probe})
        arrays = {name: tensor.to("cpu", copy=True).numpy() for name, tensor in state.items()}
        if any(np.isnan(array).any() for array in arrays.values()):
            raise self._diverged("The weights are")
        return Checkpoint(arrays, {"updates": self.updates})

    def _restore(self, checkpoint: Checkpoint) -> int:
        for name, tensor in self._dqn.state().items():
            saved = checkpoint.arrays.get(name)
            if saved is None or saved.shape != tensor.shape:
                raise QfleetError(f"The checkpoint does not fit the network: see {name}.")
            tensor.copy_(torch.tensor(saved))
        if "probe" in checkpoint.arrays:
            self._probe = torch.tensor(checkpoint.arrays["probe"], device=self._dqn.device)
        return checkpoint.updates

    def close(self) -> None:
        self._reader.close()
