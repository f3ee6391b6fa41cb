"""Starts and ends the processes that send a run to Weights & Biases or MLflow.

Each reads metrics.jsonl by itself. So the driver never waits for a tracker, queues nothing for it
and does not import its library, and a tracker that comes back gets what it has missed.
"""

import contextlib
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from qfleet.run import Run
from qfleet_core.errors import QfleetError
from qfleet_core.files import writing

PATIENCE_SECONDS = 15.0  # after the run's end
_SENDER = "qfleet.monitoring.trackers_sender"


def require_installed(names: Iterable[str]) -> None:
    for name in names:
        spec = importlib.util.find_spec(name)
        if not (spec and spec.origin):  # W&B's folder ./wandb passes for a namespace package
            raise QfleetError(
                f"The tracker {name} is not installed. Try: pip install 'qfleet[{name}]'"
            )


class Trackers:
    """Leave it after the last status, which tells the trackers how the run has ended."""

    def __init__(self, run: Run, names: Iterable[str], say: Callable[[str], None]) -> None:
        self._run = run
        self._names = names
        self._say = say
        self._senders: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Trackers:
        self._senders = {name: self._start(name) for name in dict.fromkeys(self._names)}
        return self

    def _start(self, name: str) -> subprocess.Popen[bytes]:
        log = self._run.path / "trackers" / f"{name}.log"
        with writing(log):
            log.parent.mkdir(exist_ok=True)
            errors = log.open("ab")
        follow = f"--follow={PATIENCE_SECONDS}"
        with errors:
            sender = subprocess.Popen(
                [sys.executable, "-P", "-m", _SENDER, name, self._run.path, follow],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for the run, whose end must still be sent
            )
        assert sender.stdout
        os.set_blocking(sender.stdout.fileno(), False)
        return sender

    def relay(self, _status: dict[str, Any]) -> None:
        """Turn what the senders have to say into the run's events."""
        for line in self._news():
            self._say(line)

    def _news(self) -> Iterator[str]:
        for sender in self._senders.values():
            assert sender.stdout
            yield from (sender.stdout.read() or b"").decode(errors="replace").splitlines()

    def __exit__(self, *exception: object) -> None:
        with contextlib.ExitStack() as stack:
            for sender in self._senders.values():
                stack.enter_context(sender)
                stack.callback(_kill, sender)
                assert sender.stdin
                with contextlib.suppress(BrokenPipeError):
                    sender.stdin.write(b"\n")  # closing would not do: a fork may hold the pipe too
            deadline = time.monotonic() + PATIENCE_SECONDS
            for sender in self._senders.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    sender.wait(deadline - time.monotonic())
            news = list(self._news())
            news += [self._advice(name) for name, s in self._senders.items() if s.poll() != 0]
        with contextlib.suppress(QfleetError):  # a full disk must not hide why the run has ended
            for line in news:
                self._say(line)

    def _advice(self, name: str) -> str:
        command = f"python -m {_SENDER} {name} {shlex.quote(str(self._run.path))}"
        return f"{name} does not have the whole run. To send the rest: {command}"


def _kill(sender: subprocess.Popen[bytes]) -> None:
    if sender.poll() is None:
        os.killpg(sender.pid, signal.SIGKILL)
