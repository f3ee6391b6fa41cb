"""The checkpoints that a run folder keeps: a few periodic ones, the best, and the one that won."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from qfleet.run import Run
from qfleet_core.errors import QfleetError
from qfleet_core.files import writing
from qfleet_learner.checkpoint import Checkpoint, DamagedCheckpoint


class Checkpoints:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._folder = run.path / "checkpoints"

    def periodic(self) -> list[int]:
        """Their update counts, oldest first."""
        stems = (path.stem for path in self._folder.glob("*.safetensors"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def path(self, name: str | int) -> Path:
        return self._folder / f"{name}.safetensors"

    def save(self, name: str | int, checkpoint: Checkpoint) -> None:
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        checkpoint.write(self.path(name))

    def save_periodic(self, checkpoint: Checkpoint, keep: int) -> None:
        self.save(checkpoint.updates, checkpoint)
        for updates in [n for n in self.periodic() if n <= checkpoint.updates][:-keep]:
            self.path(updates).unlink()

    def latest(self, warn: Callable[[str], None], set_aside: bool = False) -> Checkpoint | None:
        """The newest one that is intact, or None if none was ever written."""
        damaged: list[Path] = []
        for path in map(self.path, reversed(self.periodic())):
            try:
                checkpoint = Checkpoint.read(path)
            except DamagedCheckpoint as error:
                warn(f"{error} Trying the one before it.")
                damaged.append(path)
                continue
            for path in damaged if set_aside else ():
                path.rename(path.with_suffix(".damaged"))
            return checkpoint
        if damaged:
            raise QfleetError(f"Every checkpoint in {self._folder} is damaged.")
        return None

    def best_score(self) -> float | None:
        with contextlib.suppress(DamagedCheckpoint):  # or missing
            return float(Checkpoint.read(self.path("best")).facts["score"])
        return None

    def pick(self, name: str | int | None, warn: Callable[[str], None]) -> Checkpoint:
        """By default the run's final weights: those that met `until_score`, else the latest."""
        if name is None and self._run.status()["solved"]:
            name = "solved"
        if name in (None, "latest"):
            if checkpoint := self.latest(warn):
                return checkpoint
            raise QfleetError(f"{self._run.path} has no checkpoint yet.")
        kept = [
            *map(str, self.periodic()),
            *(n for n in ("best", "solved") if self.path(n).exists()),
        ]
        if str(name) not in kept:
            raise QfleetError(
                f"There is no checkpoint {name!r}. Kept: {', '.join(kept) or 'none'}."
            )
        return Checkpoint.read(self.path(str(name)))
