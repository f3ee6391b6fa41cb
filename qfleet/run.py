"""A run folder: what is in it, and how to read it or steer it while the run is live."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically, writing

if TYPE_CHECKING:
    from qfleet_core.spec import Spec

FORMAT = 1
LIVE = ("starting", "running")
_OWN_NAMES = ("config.yaml", "run.json", "status.json", "metrics.jsonl", "checkpoints", "replay")


class Run:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # A Ray job starts in a copy of its working folder, which Ray deletes afterwards.
        base = Path.home() if "runtime_resources" in Path.cwd().parts else Path.cwd()
        self.path = base / Path(path).expanduser()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    def about(self) -> dict[str, Any]:
        """The format, the environment's spec and the versions that made the run."""
        about = self._read("run.json")
        if about["format"] > FORMAT:
            raise QfleetError(f"{self.path} is in format {about['format']}. Upgrade qfleet.")
        return about

    def spec(self) -> "Spec":
        from qfleet_core.spec import Spec

        saved = self.about()["spec"]
        return Spec(**saved | {"shape": tuple(saved["shape"])})

    def settings(self) -> dict[str, Any]:
        from qfleet.planning import config_file

        self.about()
        return config_file.read(self.path / "config.yaml")

    def status(self) -> dict[str, Any]:
        live = self.is_live()  # first, or a run that ends in between would look killed
        status = self._read("status.json")
        if status["state"] in LIVE and not live:
            status |= {"state": "failed", "reason": "Its driver was killed. It can be resumed."}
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
        return records

    def stop(self, timeout: float = 120) -> None:
        """End a live run with a checkpoint, and wait for that. Otherwise do nothing."""
        self.about()
        if self.is_live():
            self._write("stop.request", {})
        deadline = time.monotonic() + timeout
        while self.is_live():
            if time.monotonic() > deadline:
                raise QfleetError(f"The run is still going {timeout:g} s after the request.")
            time.sleep(0.1)

    def scale(self, actors: int | str) -> None:
        """Ask a live run for this many actors, or for `auto`."""
        from qfleet_core.config import Config

        status = self.status()
        if status["state"] not in LIVE:
            raise QfleetError(f"The run is not live. Try: qfleet resume RUN --actors {actors}")
        wanted = Config(env="", actors=actors).actors
        if wanted != "auto" and wanted > status["actor_limit"]:
            raise QfleetError(
                f"This run has room for {status['actor_limit']} actors, not {wanted}."
            )
        self._write("scale.request", {"actors": wanted})

    def is_live(self) -> bool:
        try:
            with (self.path / "lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False

    # For the run's own driver.

    def require_unused(self) -> None:
        if self.path.is_file():
            raise QfleetError(f"{self.path} is a file, not a folder.")
        for name in _OWN_NAMES:
            if (self.path / name).exists():
                raise QfleetError(
                    f"{self.path} already holds a run, or at least its {name}. "
                    "Choose another --out, or go on with: qfleet resume RUN"
                )

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the lock that marks the run as live. The system frees it however we end."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / "lock").open("ab")
        with lock:
            for _ in range(20):  # a reader holds it for a moment too
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
            else:
                raise QfleetError(f"{self.path} holds a run that is still going.")
            for request in ("stop", "scale"):
                self.take_request(request)
            yield

    def take_request(self, name: str) -> dict[str, Any] | None:
        path = self.path / f"{name}.request"
        if not path.exists():
            return None
        taken = path.rename(path.with_suffix(".taken"))  # so that a newer one is not lost
        request = self._read(taken.name)
        taken.unlink()
        return request

    def write_about(self, **about: Any) -> None:
        self._write("run.json", {"format": FORMAT} | about, durable=True)

    def write_status(self, status: dict[str, Any]) -> None:
        self._write("status.json", status, durable=status["state"] not in LIVE)

    def _write(self, name: str, value: Any, durable: bool = False) -> None:
        write_atomically(self.path / name, json.dumps(value, indent=1).encode(), durable=durable)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            raise QfleetError(f"{self.path} holds no run: it has no {name}.") from None
        except (OSError, ValueError, TypeError) as error:
            raise QfleetError(f"Cannot read {self.path / name}: {error}.") from error
