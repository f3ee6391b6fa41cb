"""A run folder: what is in it, and how to read it or steer it while the run is live."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically, writing

if TYPE_CHECKING:
    from qfleet_core.data.spec import Spec

FORMAT = 1
LIVE = ("starting", "running")
_OWN_NAMES = ("config.yaml", "run.json", "status.json", "metrics.jsonl", "checkpoints", "replay")
_STALE_SECONDS = 2.0  # past the time at which the next status was due


def score_is_final(status: dict[str, Any]) -> bool:
    """Whether `eval_score` is that of the weights which the run has ended with."""
    same = status.get("solved") or status["eval_at_updates"] == status.get("updates", 0)
    return status["state"] not in LIVE and same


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
        from qfleet_core.data.spec import Spec

        saved = self.about()["spec"]
        return Spec(**saved | {"shape": tuple(saved["shape"])})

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

    def stop(self, timeout: float = 120) -> None:
        """End a live run with a checkpoint, and wait for that. Otherwise do nothing.

        The final weights get a minute for their evaluation, which another `stop` skips.
        """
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

    def is_live(self) -> bool:
        try:
            with (self.path / "lock").open("rb") as lock:
                return not self._try_lock(lock, exclusive=False)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def _try_lock(self, file: IO[bytes], exclusive: bool) -> bool:
        import fcntl  # Windows has none, and must get as far as being told so

        try:
            fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise QfleetError(
                f"The file system of {self.path} has no flock ({error.strerror}), which marks a "
                "live run. Keep the run folder on another, or mount this one with locks."
            ) from error
        return True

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
                if self._try_lock(lock, exclusive=True):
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

    def write_status(self, status: dict[str, Any], next_in: float = 0.0) -> None:
        timing = {"written_at": time.time(), "next_in": next_in}
        self._write("status.json", status | timing, durable=status["state"] not in LIVE)

    def _write(self, name: str, value: Any, durable: bool = False) -> None:
        text = json.dumps(value, indent=1 if durable else None)  # indenting is ten times slower
        write_atomically(self.path / name, text.encode(), durable=durable)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            raise QfleetError(f"{self.path} holds no run: it has no {name}.") from None
        except (OSError, ValueError, TypeError) as error:
            raise QfleetError(f"Cannot read {self.path / name}: {error}.") from error
