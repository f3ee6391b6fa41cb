"""Hands a sweep's runs to its workers, until they are done or it is asked to stop."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from qfleet.api import Slot
from qfleet.fleet.ray_session import ONE_THREAD
from qfleet.run import Run
from qfleet.sweeps import worker
from qfleet.sweeps.job import Job, pickled

_TICK_SECONDS = 0.2
_STOP_SECONDS = 90.0  # a run waits a minute for its learner's checkpoint
_EXIT_SECONDS = 5.0


class _Worker:
    def __init__(self, slot: Slot, address: str | None) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            # Not multiprocessing's own start, which would run the user's script again.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | ONE_THREAD,
                start_new_session=True,  # Ctrl-C is for the sweep to pass on
            )
        self.job: Job | None = None
        self._send(sys.path)
        self._send((slot, address))

    def start(self, job: Job) -> None:
        self.job = job
        self._send(job)

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `failure` will tell that it has died
            self.connection.send_bytes(pickled(message))

    def has_ended_its_job(self) -> bool:
        """A process that an environment has forked can hold a dead worker's connection open."""
        return self.connection.poll() or self.process.poll() is not None

    def failure(self) -> str | None:
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        code = self.process.wait()
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return f"Its process {how}."

    def close(self) -> None:
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        self.process.kill()
        self.process.wait()


class Pool:
    def __init__(self, size: int, slot: Slot, address: str | None) -> None:
        self._size = size
        self._slot = slot
        self._address = address
        self._workers: list[_Worker] = []

    def close(self) -> None:
        for each in self._workers:  # first, so that they end side by side
            each.connection.close()
        while self._workers:
            self._workers.pop().close()

    def work(
        self, jobs: list[Job], done: Callable[[Run], bool], stopping: Callable[[], bool]
    ) -> Iterator[tuple[Run, str | None] | None]:
        """Yields each run as it ends, with why it failed if it did, and None now and then."""
        waiting, deadline = list(jobs), None
        while waiting or self._busy():
            if deadline is None and stopping():
                waiting, deadline = [], time.monotonic() + _STOP_SECONDS
                for each in self._busy():
                    each.process.terminate()
            if deadline and time.monotonic() > deadline:
                return
            self._hand_out(waiting, done)
            busy = self._busy()
            multiprocessing.connection.wait([each.connection for each in busy], _TICK_SECONDS)
            for each in filter(_Worker.has_ended_its_job, busy):
                assert each.job
                run, failure, each.job = each.job.run, each.failure(), None
                if failure or not waiting:  # after a failure, its state is not to be trusted
                    self._workers.remove(each)
                    each.close()
                yield run, None if deadline else failure
            yield None

    def _busy(self) -> list[_Worker]:
        return [each for each in self._workers if each.job]

    def _hand_out(self, waiting: list[Job], done: Callable[[Run], bool]) -> None:
        """A run that is live is still saving after a kill, or was resumed by hand: it waits."""
        while len(self._busy()) < self._size:
            if not (job := next((job for job in waiting if not job.run.is_live()), None)):
                return
            waiting.remove(job)
            if done(job.run):
                continue
            if not (idle := next((each for each in self._workers if not each.job), None)):
                self._workers.append(idle := _Worker(self._slot, self._address))
            idle.start(job)
