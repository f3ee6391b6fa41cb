"""Environments in processes of their own, so that they wait at the same time and share nothing.

One small process forks them all, and itself imports none of the user's code. It ends them when
its input closes, which happens however the role ends.
"""

import contextlib
import importlib
import os
import pickle
import selectors
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, Pipe, wait

import psutil

from qfleet_actors.envs.base import Result
from qfleet_actors.envs.catalog import make_env
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.heartbeat import beat
from qfleet_core.roles import seed_globals
from qfleet_core.settings.config import ATARI_ONLY, Config
from qfleet_core.settings.user_code import UserCode

_BUSY_SHARE = 0.75  # while more are at work, the actor waits, so as to choose actions in batches
_OVERDUE_SECONDS = 3.0  # then the rest wait too, so that a hang shows as the role's
_CLOSE_SECONDS = 3.0
_SAFE_TO_FORK = ("torch", "numba", "scipy", "pandas", "matplotlib")  # just after their import
_ENV_SETTINGS = ("env", "env_args", "frame_stack", *ATARI_ONLY)


class EnvFailed(Exception):
    """An environment's own exception, as text, or the end of its process."""


class EnvProcesses:
    def __init__(self, config: Config, spec: Spec, seeds: dict[int, int]) -> None:
        code = UserCode.pack(config, only=_ENV_SETTINGS)
        self._pipes, theirs = zip(*(Pipe() for _ in seeds), strict=True)
        descriptors = [pipe.fileno() for pipe in theirs]
        self._parent = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import fork_all; fork_all()"],
            stdin=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C is for the run, which then ends them in good order
        )
        assert self._parent.stdin
        jobs = list(zip(descriptors, seeds.items(), strict=True))
        pickle.dump((code, spec, jobs), self._parent.stdin)
        self._parent.stdin.flush()
        self._selector = selectors.DefaultSelector()
        for i, pipe in enumerate(self._pipes):
            theirs[i].close()
            self._selector.register(pipe, selectors.EVENT_READ, i)
        self._asked_at: dict[int, float] = {}  # oldest first

    def ask(self, i: int, action: int | None) -> None:
        self._asked_at[i] = time.monotonic()
        with contextlib.suppress(ConnectionError):  # its last answer says why
            self._pipes[i].send(action)

    def answers_within(self, seconds: float) -> bool:
        return bool(self._selector.select(seconds))

    def results(self, everyone: bool) -> Iterator[Result]:
        while self._asked_at:
            oldest, since = next(iter(self._asked_at.items()))
            if everyone or time.monotonic() - since > _OVERDUE_SECONDS:
                ready = [oldest]
            else:
                busy = len(self._asked_at) > _BUSY_SHARE * len(self._pipes)
                ready = [key.data for key, _ in self._selector.select(None if busy else 0)]
            if not ready:
                return
            for i in ready:
                yield self._await_environment(i)

    def _await_environment(self, i: int) -> Result:
        try:
            answer = self._pipes[i].recv()
        except EOFError, ConnectionError:
            raise EnvFailed("The environment's process died.") from None
        if isinstance(answer, Exception):
            raise answer
        del self._asked_at[i]
        beat()
        return i, answer

    def close(self) -> None:
        self._selector.close()
        for pipe in self._pipes:
            pipe.close()
        if self._parent.returncode is None:
            self._parent.communicate()


def fork_all() -> None:
    code, spec, jobs = pickle.load(sys.stdin.buffer)
    heard, told = Pipe(duplex=False)
    children = []
    for n, (descriptor, (index, seed)) in enumerate(jobs):
        if not (pid := os.fork()):
            for later, _ in jobs[n + 1 :]:
                os.close(later)
            os.set_inheritable(descriptor, False)
            _serve(Connection(descriptor), code, spec, seed, index, None if n else told)
            return
        children.append(psutil.Process(pid))
        os.close(descriptor)
        if n == 0 and len(jobs) > 2:
            told.close()
            _import_for_all(heard)
    sys.stdin.buffer.read()
    psutil.wait_procs(children, _CLOSE_SECONDS)
    os.killpg(0, signal.SIGKILL)  # those that hang, and programs that they have left running


def _import_for_all(heard: Connection) -> None:
    """The large libraries that the first one's code has imported. Later forks share one copy."""
    with contextlib.suppress(EOFError):
        for name in heard.recv() if heard in wait([heard, 0]) else ():
            importlib.import_module(name)


def _serve(
    pipe: Connection, code: UserCode, spec: Spec, seed: int, index: int, tell: Connection | None
) -> None:
    """Answers each action with its outcome, and None with the first frame of a new episode."""
    with contextlib.ExitStack() as stack:
        try:
            seed_globals(seed)
            config = code.unpack(on_drivers_node=True)
            if tell:
                tell.send([name for name in _SAFE_TO_FORK if name in sys.modules])
            env = make_env(config, spec, seed, index)
            stack.callback(env.close)
            while (action := _next_request(pipe)) != -1:
                _answer(pipe, env.reset() if action is None else env.step(action))
        except QfleetError as error:
            _answer(pipe, QfleetError(str(error)))
        except BaseException as error:  # also a simulator's `sys.exit`
            _answer(pipe, EnvFailed(f"{error}\n{traceback.format_exc().rstrip()}"))


def _next_request(pipe: Connection) -> int | None:
    """-1 when the role has gone."""
    try:
        request: int | None = pipe.recv()
    except EOFError, ConnectionError:
        return -1
    return request


def _answer(pipe: Connection, answer: object) -> None:
    with contextlib.suppress(ConnectionError):
        pipe.send(answer)
