"""What the folders of runs and of sweeps share: a lock that marks them live, and requests."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, ClassVar

from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically, writing

FORMAT = 1


class Folder:
    KIND: ClassVar[str]  # `run` or `sweep`, which also names the file that describes it

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # A Ray job starts in a copy of its working folder, which Ray deletes afterwards.
        base = Path.home() if "runtime_resources" in Path.cwd().parts else Path.cwd()
        self.path = base / Path(path).expanduser()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    def about(self) -> dict[str, Any]:
        about = self._read(f"{self.KIND}.json")
        if not isinstance(about.get("format"), int):
            raise QfleetError(f"{self.path} has a {self.KIND}.json that qfleet did not write.")
        if about["format"] > FORMAT:
            raise QfleetError(f"{self.path} is in format {about['format']}. Upgrade qfleet.")
        return about

    def stop(self, timeout: float = 120) -> None:
        """End what is live with a checkpoint, and wait for that. Otherwise do nothing.

        A single run gets a minute to evaluate its final weights, which another `stop` skips.
        """
        self.about()
        if self.is_live():
            self._write("stop.request", {})
        deadline = time.monotonic() + timeout
        while self.is_live():
            if time.monotonic() > deadline:
                raise QfleetError(
                    f"The {self.KIND} is still going {timeout:g} s after the request."
                )
            time.sleep(0.1)

    def is_live(self) -> bool:
        try:
            with (self.path / "lock").open("rb") as lock:
                return not self._try_lock(lock, exclusive=False)
        except FileNotFoundError, NotADirectoryError:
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

    # For the process that owns the folder.

    def require_no_other_kind(self) -> None:
        if self.path.is_file():
            raise QfleetError(f"{self.path} is a file, not a folder.")
        for kind in {"run", "sweep"} - {self.KIND}:
            if (self.path / f"{kind}.json").exists():
                raise QfleetError(f"{self.path} holds a {kind}, not a {self.KIND}.")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the lock that marks the folder as live. The system frees it however we end."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / "lock").open("ab")
        with lock:
            for _ in range(20):  # a reader holds it for a moment too
                if self._try_lock(lock, exclusive=True):
                    break
                time.sleep(0.01)
            else:
                raise QfleetError(f"{self.path} holds a {self.KIND} that is still going.")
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
        self._write(f"{self.KIND}.json", {"format": FORMAT} | about, durable=True)

    def _write(self, name: str, value: Any, durable: bool = False) -> None:
        text = json.dumps(value, indent=1 if durable else None)  # indenting is ten times slower
        write_atomically(self.path / name, text.encode(), durable=durable)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except FileNotFoundError, NotADirectoryError:
            self.require_no_other_kind()
            raise QfleetError(f"{self.path} holds no {self.KIND}: it has no {name}.") from None
        except (OSError, ValueError, TypeError) as error:
            raise QfleetError(f"Cannot read {self.path / name}: {error}.") from error
