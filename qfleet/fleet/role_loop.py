"""A role at work in a process of its own. It needs nothing from the driver to keep going."""

import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack

from qfleet.fleet.base import Launch, Lost, Reported, Started
from qfleet.fleet.control import Uplink
from qfleet.fleet.role_log import RoleLog
from qfleet.fleet.watchdog import Watchdog
from qfleet_core.errors import QfleetError
from qfleet_core.heartbeat import beat
from qfleet_core.roles import Role

_SLICE_SECONDS = 0.05  # between looks at the driver's orders

Build = Callable[[ExitStack], tuple[Role, Started]]  # the stack is closed when the role ends


class RoleLoop:
    """One thread builds, steps and closes the role, as many simulators demand."""

    def __init__(self, launch: Launch, build: Build, uplink: Uplink) -> None:
        self._name = launch.name
        self._uplink = uplink
        self._log = RoleLog(launch)
        self._waits: dict[str, float] = defaultdict(float)
        self._stopping = False
        self._thread = threading.Thread(target=self._live, args=(build,), daemon=True)
        self._thread.start()
        Watchdog(launch.name, self._thread, uplink).start()

    def stop(self, seconds: float) -> None:
        self._stopping = True
        self._thread.join(seconds)

    def _live(self, build: Build) -> None:
        with ExitStack() as stack:
            try:
                role, started = build(stack)
                stack.callback(role.close)
                self._uplink.send(started)
                self._work(role)
            except QfleetError as error:
                self._uplink.send(QfleetError(f"{self._name}: {error}"))
            except BaseException:  # also a simulator's `sys.exit`
                traceback.print_exc()
                # As text: the driver may be unable to unpickle a user's exception.
                self._uplink.send(Lost(self._name, traceback.format_exc().rstrip(), "raised"))

    def _work(self, role: Role) -> None:
        uplink, started = self._uplink, time.monotonic()
        obeyed, reported_at, done = None, -float("inf"), False
        while not self._stopping:
            beat()
            uplink.poll()
            if (orders := uplink.orders) is None:
                time.sleep(_SLICE_SECONDS / 5)
                continue
            if orders is not obeyed:
                obeyed = orders
                role.direct(orders.directive)
            self._slice(role)
            now = time.monotonic()
            awaited = orders.directive.finish and not done
            if uplink.answered and now - reported_at >= (0 if awaited else orders.interval):
                report = role.report()
                reported = Reported(self._name, report, now - started, dict(self._waits))
                uplink.send(reported)
                self._log.note(reported)
                reported_at, done = now, report.done

    def _slice(self, role: Role) -> None:
        deadline = time.monotonic() + _SLICE_SECONDS
        while time.monotonic() < deadline:
            if reason := role.step():
                before = time.monotonic()
                role.wait(max(0.001, deadline - before))
                self._waits[reason] += time.monotonic() - before
