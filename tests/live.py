"""Runs of the real command, watched from outside."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from qfleet import QfleetError, Run

QFLEET = (sys.executable, "-m", "qfleet")
TESTS = Path(__file__).parent
PATIENCE = 150  # seconds; only a hang takes this long


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


class Live:
    """A driver process. On leaving, whatever it started and left is killed."""

    def __init__(self, folder, *arguments, prefix=(), env=None, cwd=None):
        self.run = Run(folder)
        self.log = self.run.path.with_suffix(".log")
        self.family = set()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *QFLEET, *map(str, arguments)],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | (env or {}),
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        print(self.log.read_text())
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def processes(self):
        """The driver and all that it has ever started, as far as they still run."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                driver = psutil.Process(self.process.pid)
                self.family |= {driver, *driver.children(recursive=True)}
        return [process for process in self.family if _runs(process)]

    def until(self, condition):
        """The first status that meets the condition."""

        def met():
            assert self.process.poll() is None, "the driver has ended"
            with contextlib.suppress(QfleetError):  # the folder is not there yet
                status = self.run.status()
                return status["state"] == "running" and condition(status) and status

        status = wait_for(met, f"line {condition.__code__.co_firstlineno}")
        self.processes()
        return status

    def until_it_learns_on(self):
        """Both sides move, past anything that was already under way."""
        for _ in range(2):
            before = self.run.status()
            status = self.until(
                lambda s, before=before: (
                    s["inserts"] > before["inserts"] and s["updates"] > before["updates"]
                )
            )
        return status

    def role(self, name):
        return role_in(self.run.status(), name)

    def ended(self):
        """The exit status, once nothing is left running."""
        code = self.process.wait(PATIENCE)
        # After a kill, Ray's own agents take a minute to notice.
        wait_for(
            lambda: all(code < 0 and _is_agent(process) for process in self.processes()),
            "the run's processes to end",
        )
        return code


def role_in(status, name):
    return next(role for role in status["roles"] if role["name"] == name)


def _is_agent(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "Agent" in "".join(process.cmdline()[:1])
    return False


def _runs(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
