"""A run folder: what is in it, and how to read it or steer it while the run is live."""

import contextlib
import json
import time
from typing import TYPE_CHECKING, Any

from qfleet.folder import Folder
from qfleet_core.errors import QfleetError

if TYPE_CHECKING:
    from qfleet_core.data.spec import Spec
    from qfleet_core.roles import RatioOrigin

LIVE = ("starting", "running")
_OWN_NAMES = ("config.yaml", "run.json", "status.json", "metrics.jsonl", "checkpoints", "replay")
_STALE_SECONDS = 2.0  # past the time at which the next status was due


def score_is_final(status: dict[str, Any]) -> bool:
    """Whether `eval_score` is that of the weights which the run has ended with."""
    same = status.get("solved") or status["eval_at_updates"] == status.get("updates", 0)
    return status["state"] not in LIVE and same


class Run(Folder):
    """`about` gives the format, the environment's spec and the versions that made the run."""

    KIND = "run"

    def spec(self) -> Spec:
        from qfleet_core.data.spec import Spec

        return Spec.from_json(self.about()["spec"])

    def ratio_origin(self) -> RatioOrigin:
        from qfleet_core.roles import RatioOrigin

        return RatioOrigin(**self.about().get("ratio_origin", {}))

    def settings(self) -> dict[str, Any]:
        from qfleet_core.settings import config_file

        self.about()
        return config_file.read(self.path / "config.yaml")

    def status(self) -> dict[str, Any]:
        live = self.is_live()  # first, or a run that ends in between would look killed
        status = self._read("status.json")
        if status["state"] in LIVE and not live:
            killed = {"state": "failed", "reason": "Its driver was killed. It can be resumed."}
            status |= status.get("ending") or killed
        if "eval_at_updates" not in status:  # older folders have that in their metrics only
            last = [{}, *(record for record in self.metrics() if "eval_score" in record)][-1]
            status |= {"eval_at_steps": last.get("steps"), "eval_at_updates": last.get("updates")}
        status |= {"eval_is_final": score_is_final(status), "stale_seconds": None}
        age = time.time() - status.get("written_at", time.time())
        if status["state"] == "running" and age > status.get("next_in", 0) + _STALE_SECONDS:
            advice = f"these figures are {age:.0f} s old: the driver is paused, or in a callback"
            status |= {"stale_seconds": age, "bottleneck": None, "advice": advice}
        return status

    def metrics(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl. A line that a kill cut short is left out."""
        records = []
        with (
            contextlib.suppress(FileNotFoundError),
            (self.path / "metrics.jsonl").open("rb") as file,
        ):
            for line in file:
                with contextlib.suppress(ValueError):
                    records.append(json.loads(line))
        return [record for record in records if isinstance(record, dict)]

    def scale(self, actors: int | str) -> None:
        """Ask a live run for this many actors, or for `auto`."""
        from qfleet_core.settings.config import Config

        status = self.status()
        if status["state"] not in LIVE:
            raise QfleetError(f"The run is not live. Try: qfleet resume RUN --actors {actors}")
        wanted = Config(env="", actors=actors).actors
        if wanted != "auto" and wanted > status["actor_limit"]:
            raise QfleetError(
                f"This run has room for {status['actor_limit']} actors, not {wanted}."
            )
        self._write("scale.request", {"actors": wanted})

    # For the run's own driver.

    def require_unused(self) -> None:
        self.require_no_other_kind()
        for name in _OWN_NAMES:
            if (self.path / name).exists():
                raise QfleetError(
                    f"{self.path} already holds a run, or at least its {name}. "
                    "Choose another --out, or go on with: qfleet resume RUN"
                )

    def write_status(self, status: dict[str, Any], next_in: float = 0.0) -> None:
        timing = {"written_at": time.time(), "next_in": next_in}
        self._write("status.json", status | timing, durable=status["state"] not in LIVE)
