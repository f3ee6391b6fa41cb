"""Several environments side by side, with their observations in one array for the network."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from qfleet_actors.envs.base import Env, Outcome, Result
from qfleet_actors.envs.catalog import make_env
from qfleet_actors.envs.processes import EnvProcesses
from qfleet_actors.scores import Episode
from qfleet_core.data.spec import Spec
from qfleet_core.heartbeat import beat
from qfleet_core.settings.config import Config


class InLine:
    """Environments that take turns in this thread."""

    def __init__(self, config: Config, spec: Spec, seeds: dict[int, int]) -> None:
        self.envs: list[Env] = []
        self._results: deque[Result] = deque()
        for index, seed in seeds.items():
            self.envs.append(make_env(config, spec, seed, index))
            beat()

    def ask(self, i: int, action: int | None) -> None:
        env = self.envs[i]
        self._results.append((i, env.reset() if action is None else env.step(action)))
        beat()

    def results(self, everyone: bool) -> Iterator[Result]:
        while self._results:
            yield self._results.popleft()

    def close(self) -> None:
        while self.envs:
            self.envs.pop().close()


class EnvBatch:
    """Each `reset` and `step` is a request, whose answer comes from `results`."""

    def __init__(
        self, config: Config, spec: Spec, indices: range, rng: np.random.Generator
    ) -> None:
        """`indices` are the numbers of these environments among all of the run's."""
        seeds = dict(zip(indices, rng.integers(2**31, size=len(indices)).tolist(), strict=True))
        self.pool = (EnvProcesses if config.env_processes else InLine)(config, spec, seeds)
        self.spec = spec
        self.observations = np.zeros((len(indices), *spec.shape), spec.dtype)
        self.episodes = [Episode() for _ in indices]  # those under way

    def __len__(self) -> int:
        return len(self.episodes)

    def reset(self, i: int) -> None:
        self.pool.ask(i, None)

    def step(self, i: int, action: int) -> None:
        self.pool.ask(i, action)

    def results(self, everyone: bool = True) -> Iterator[Result]:
        """Also those of requests made meanwhile. Without `everyone`, it leaves slow ones out."""
        for i, result in self.pool.results(everyone):
            if not isinstance(result, Outcome):
                self.observations[i] = result  # an episode's first frame fills the whole stack
                self.episodes[i] = Episode()
            else:
                self.episodes[i].add(result.score, result.info)
                self._push(i, result.frame)
            yield i, result

    def _push(self, i: int, frame: np.ndarray) -> None:
        stack = self.observations[i].reshape(-1)  # NumPy shifts a flat array in place
        if self.spec.stack > 1:
            stack[: -frame.size] = stack[frame.size :]
        stack[-frame.size :] = frame.reshape(-1)

    def close(self) -> None:
        self.pool.close()
