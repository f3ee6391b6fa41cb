"""A run in Weights & Biases or in MLflow. Their own environment variables say where it goes."""

import contextlib
import fcntl
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from qfleet.run import Run
from qfleet.sweeps.folder import Sweep
from qfleet_core.files import write_atomically
from qfleet_core.settings.config_file import flattened

_PROJECT = "qfleet"


class Point(NamedTuple):
    line: int  # of metrics.jsonl, from 0
    steps: int
    wall_seconds: float
    values: dict[str, float]


class Client(Protocol):
    """Making one opens the run in the tracker, or takes it up again."""

    where: str
    has_lines: int  # of metrics.jsonl, from before a resume

    def send(self, points: list[Point]) -> None: ...
    def finish(self, state: str) -> None: ...


class Wandb:
    def __init__(self, run: Run) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        folder = run.path / "trackers" / "wandb"
        self._run = wandb.init(
            id=run.about()["id"],
            resume="allow",
            name=run.path.name,
            group=_group(run),
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            dir=os.environ.get("WANDB_DIR", folder.parent),  # to which it adds "wandb"
            # These would describe the sender's process, and ask the cloud which machine this is.
            settings=wandb.Settings(
                console="off",
                x_disable_stats=True,
                x_disable_meta=True,
                x_disable_machine_info=True,
            ),
        )
        self._run.config.update(run.settings(), allow_val_change=True)
        # W&B's own step must rise, which ours does not after a kill or in an evaluation.
        self._run.define_metric("*", step_metric="steps")
        self.where = self._run.url or str(Path(self._run.dir).parent)
        self._count = folder / "lines-kept-offline"  # since then no server knows
        kept = self._run.offline and self._count.exists()
        self.has_lines = int(self._count.read_text()) if kept else self._run.step

    def send(self, points: list[Point]) -> None:
        for point in points:
            axes = {"steps": point.steps, "wall_seconds": point.wall_seconds}
            self._run.log(point.values | axes, step=point.line, commit=True)
            self.has_lines = point.line + 1

    def finish(self, state: str) -> None:
        offline = self._run.offline
        self._run.finish(exit_code=int(state == "failed"))
        if offline:
            write_atomically(self._count, str(self.has_lines).encode())


class Mlflow:
    def __init__(self, run: Run) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # the sender tries again
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        with locked(Path.cwd()):  # or runs race to make the default store, and the experiment
            self._client = client = MlflowClient()
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
        our_id = run.about()["id"]
        found = client.search_runs([experiment], f"tags.`qfleet.id` = '{our_id}'")
        tags = {"qfleet.id": our_id} | ({"group": group} if (group := _group(run)) else {})
        its = found[0] if found else client.create_run(experiment, None, tags, run.path.name)
        self._id, self._started = its.info.run_id, its.info.start_time
        client.update_run(self._id, "RUNNING")
        settings = {_legal(key): str(value) for key, value in flattened(run.settings()).items()}
        # A parameter cannot change, so what a resume has changed becomes a tag.
        first = its.data.params
        client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in settings.items() if key not in first],
            tags=[
                RunTag(f"resumed.{key}", value)
                for key, value in settings.items()
                if its.data.tags.get(f"resumed.{key}", first.get(key, value)) != value
            ],
        )
        self.where = f"run {self._id} of the experiment {name}"
        self.has_lines = int(its.data.tags.get("qfleet.lines", 0))

    def send(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_legal(name), value, self._started + round(1000 * p.wall_seconds), p.steps)
            for p in points
            for name, value in (p.values | {"wall_seconds": p.wall_seconds}).items()
        ]
        self._client.log_batch(self._id, metrics)
        self.has_lines = points[-1].line + 1
        self._client.set_tag(self._id, "qfleet.lines", self.has_lines)

    def finish(self, state: str) -> None:
        status = {"finished": "FINISHED", "stopped": "KILLED"}.get(state, "FAILED")
        self._client.set_terminated(self._id, status)


CLIENTS: dict[str, Callable[[Run], Client]] = {"wandb": Wandb, "mlflow": Mlflow}


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS locks no folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _group(run: Run) -> str | None:
    return sweep.path.name if (sweep := Sweep.around(run.path)) else None


def _legal(name: str) -> str:
    """MLflow takes few characters, and may keep `a` as a file and `a/sum` in a folder `a`."""
    section, slash, rest = name.partition("/") if "_info/" in name[:11] else ("", "", name)
    rest = re.sub("/sum$", ".sum", rest)
    legal = re.sub(r"^\.|[^\w.\- ]", "_", rest)[:50]
    if legal != rest or not legal:
        legal += f"-{zlib.crc32(rest.encode(errors='replace')):08x}"  # so that two stay two
    return section + slash + legal
