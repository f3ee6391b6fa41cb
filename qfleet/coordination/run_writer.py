"""Writes a run's status, metrics, events and checkpoints."""

import json
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from qfleet.checkpoints import Checkpoints
from qfleet.coordination.run_stats import RunStats
from qfleet.metrics import TOTALS
from qfleet.run import Run
from qfleet_actors.scores import Episode, Evaluation
from qfleet_core.files import writing
from qfleet_core.settings.config import Config
from qfleet_learner.checkpoint import Checkpoint

Listener = Callable[[dict[str, Any]], object]

_STATUS_SECONDS = 0.3
_SCORES_IN_A_RECORD = 1000


class RunWriter:
    def __init__(self, run: Run, config: Config, stats: RunStats) -> None:
        self.on_record: list[Listener] = []
        self.on_status: list[Listener] = []
        self._run = run
        self._keep = config.keep_checkpoints
        self._stats = stats
        self._checkpoints = Checkpoints(run)
        self._best = self._checkpoints.best_score()
        self._scores: deque[float] = deque(maxlen=_SCORES_IN_A_RECORD)
        self._figures: dict[str, Any] = {}
        self._status_at = self._record_at = 0.0
        self._saver = ThreadPoolExecutor(1)  # a slow disk must not hold up the roles
        self._saving: deque[Future[None]] = deque()
        self._metrics = run.path / "metrics.jsonl"
        if self._metrics.exists():
            with writing(self._metrics), self._metrics.open("rb+") as file:
                file.truncate(file.read().rfind(b"\n") + 1)  # a line that a kill cut short

    def tick(self) -> None:
        while self._saving and (self._saving[0].done() or len(self._saving) > 4):
            self._saving.popleft().result()
        if time.monotonic() - self._status_at >= self._status_seconds:
            self.status()
        # Every second at first and once a minute after ten hours, so that the file stays small.
        facts, pause = self._stats.facts, min(60, max(1, self._stats.wall_seconds / 600))
        training = facts["state"] == "running" and not facts["ending"]
        if training and time.monotonic() - self._record_at >= pause:
            self.progress()
            self._record_at = time.monotonic()  # from here, so a slow callback leaves us time

    @property
    def _status_seconds(self) -> float:
        """It lists every role, so a large fleet's is written less often."""
        return max(_STATUS_SECONDS, math.sqrt(len(self._stats.roles)) / 20)

    def status(self) -> None:
        self._status_at = time.monotonic()
        status = self._stats.status()
        self._run.write_status(status, self._status_seconds)
        for listener in self.on_status:
            listener(status)

    def progress(self) -> None:
        if self._stats.totals["steps"]:
            scores = list(self._scores)
            self._scores.clear()
            self._figures = self._stats.figures() | {"info": self._stats.train_info()}
            self._record("train", **self._figures, scores=scores)

    def repeat_progress(self) -> None:
        """So that the last record has the totals, with the rates that training ended at."""
        now = {"wall_seconds": self._stats.wall_seconds}
        self._record("train", **self._figures | now, scores=[])

    def episode(self, episode: Episode) -> None:
        self._stats.scores.append(episode.score)
        self._stats.infos.append(episode.info)
        self._scores.append(episode.score)

    def event(self, message: str) -> None:
        self._stats.events.append({"wall_seconds": self._stats.wall_seconds, "message": message})
        self._record("event", message=message)

    def evaluation(self, evaluation: Evaluation) -> None:
        result, weights = evaluation.result, evaluation.weights
        self._stats.facts |= {
            "eval_score": result.mean,
            "eval_info": result.info,
            "eval_at_steps": evaluation.fleet_steps,
            "eval_at_updates": weights.version,
        }
        checkpoint = Checkpoint.of(weights).noting(score=result.mean, steps=evaluation.fleet_steps)
        if self._best is None or result.mean >= self._best:
            self._best = result.mean
            self._save(self._checkpoints.save, "best", checkpoint)
        if evaluation.solved:
            self._checkpoints.save("solved", checkpoint)  # before the status can point to it
            self._stats.facts["solved"] = True
        self._record(
            "eval",
            steps=evaluation.fleet_steps,
            updates=weights.version,
            eval_score=result.mean,
            scores=result.scores,
            capped=result.capped,
            info=result.info,
        )

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        totals = {key: self._stats.totals[key] for key in TOTALS}
        checkpoint = checkpoint.noting(wall_seconds=self._stats.wall_seconds, **totals)
        self._save(self._checkpoints.save_periodic, checkpoint, self._keep)

    def finish_saving(self) -> None:
        while self._saving:
            self._saving.popleft().result()

    def _save(self, save: Callable[..., None], *arguments: Any) -> None:
        self._saving.append(self._saver.submit(save, *arguments))

    def _record(self, kind: str, **values: Any) -> None:
        when = {"wall_seconds": self._stats.wall_seconds, "steps": self._stats.totals["steps"]}
        record = {"kind": kind} | when | values
        with writing(self._metrics), self._metrics.open("a") as file:
            file.write(json.dumps(record) + "\n")
        for listener in self.on_record:
            listener(record)
