"""One run of a sweep, as it travels to a worker and is carried out there."""

from dataclasses import dataclass
from typing import Any

import cloudpickle  # type: ignore[import-untyped, unused-ignore]
import gymnasium
from gymnasium.envs.registration import EnvSpec

from qfleet import api
from qfleet.run import Run
from qfleet.sweeps.manifest import PLACEMENT
from qfleet_core.settings import config_file
from qfleet_core.settings.config import Config


def pickled(message: object) -> bytes:
    """Code from a script or a notebook goes by value."""
    return bytes(cloudpickle.dumps(message))


@dataclass(frozen=True, eq=False)
class Job:
    run: Run
    config: Config
    settings: dict[str, Any]  # on top of it
    registered: EnvSpec | None  # the sweep's process may be the only one that knows the id

    def carry_out(self, slot: api.Slot) -> None:
        if self.registered:
            gymnasium.registry[self.registered.id] = self.registered
        if any((self.run.path / name).exists() for name in ("status.json", "checkpoints")):
            api.resume(self.run, progress=False, _slot=slot, **self._again())
            return
        for name in ("run.json", "config.yaml"):  # all that a kill at its very start leaves
            (self.run.path / name).unlink(missing_ok=True)
        api.train(self.config, progress=False, _slot=slot, out=self.run, **self.settings)

    def _again(self) -> dict[str, Any]:
        """The folder has the rest: all but today's placement, and code with no import path."""
        settings = {"address": None} | self.config.given() | self.settings
        return {k: v for k, v in settings.items() if k in PLACEMENT or not config_file.can_dump(v)}
