"""A run's figures and events on the first page of the Ray dashboard."""

import contextlib
import json
import os
import secrets
import socket
import time
from pathlib import Path
from typing import Any

import ray
from ray._private.worker import global_worker

from qfleet import status_view
from qfleet_core.settings.config import Config


class RayEvents:
    """Without Prometheus, events are the only figures of ours that the dashboard can show.

    Ray's agent passes on each line of these files. Ray's own writer would not do: it stays with
    the first Ray that a process has joined.
    """

    def __init__(self, run_name: str, config: Config) -> None:
        self._name = run_name
        self._config = config
        logs = Path(global_worker.node.get_logs_dir_path())
        self._path = logs / "events" / f"event_JOBS_qfleet_{secrets.token_hex(4)}.log"
        self._job = ray.get_runtime_context().get_job_id()
        self._next_at = 0.0
        self._state: str | None = None

    def show_status(self, status: dict[str, Any]) -> None:
        if time.monotonic() < self._next_at and status["state"] == self._state:
            return
        # Ever less often, so that a weekend fits in the 10,000 events that the dashboard keeps.
        self._next_at = time.monotonic() + min(120, max(10, status["wall_seconds"] / 100))
        self._state = status["state"]
        severity = "ERROR" if status["state"] == "failed" else "INFO"
        self._emit(severity, status_view.digest(status, self._config))

    def show_record(self, record: dict[str, Any]) -> None:
        if record["kind"] == "event":
            self._emit("WARNING", record["message"])

    def _emit(self, severity: str, message: str) -> None:
        event = {
            "event_id": secrets.token_hex(18),
            "timestamp": int(time.time()),
            "severity": severity,
            "message": f"{self._name}: {message}",
            "label": "",
            "source_type": "JOBS",
            "source_hostname": socket.gethostname(),
            "source_pid": os.getpid(),
            "custom_fields": {"job_id": self._job},
        }
        # Ray's folder is not the run's: trouble there must not end training.
        with contextlib.suppress(OSError), self._path.open("a") as file:
            file.write(json.dumps(event) + "\n")
