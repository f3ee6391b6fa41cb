"""Carries out a plan in a run folder: sets everything up, and takes it down however it ends."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from qfleet.coordination.coordinator import Coordinator, Ending
from qfleet.coordination.roster import Roster
from qfleet.coordination.scaling import Scaler
from qfleet.coordination.scribe import Listener, Scribe
from qfleet.coordination.signals import Interrupts
from qfleet.coordination.tally import Tally
from qfleet.fleet import ray_session
from qfleet.fleet.base import Fleet
from qfleet.monitoring.event_file import EventFile
from qfleet.planning import summary
from qfleet.planning.plan import Plan
from qfleet.progress import Progress
from qfleet.run import Run
from qfleet_core.errors import QfleetError
from qfleet_learner.checkpoint import Checkpoint


@dataclass(frozen=True)
class Past:
    """What a resumed run goes on from."""

    status: dict[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    scores: tuple[float, ...] = ()  # of its training episodes
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Driver:
    plan: Plan
    run: Run
    cluster: ray_session.Session | None  # None for a private Ray, or for no Ray at all
    started: float
    callback: Listener | None
    progress: bool

    def drive(self, past: Past) -> None:
        tally = Tally(self.plan.config, past.status, past.scores, self.started)
        scribe = Scribe(self.run, self.plan.config, tally)
        scribe.on_record.append(EventFile(self.run.path).write)
        scribe.on_record += [self.callback] if self.callback else []
        with contextlib.ExitStack() as stack:
            interrupts = stack.enter_context(Interrupts())
            if self.progress:
                display = stack.enter_context(Progress(self.plan, self.run))
                scribe.on_status.append(display.show_status)
                scribe.on_record.append(display.show_record)
            try:
                scribe.status()
                ending = self._coordinate(tally, scribe, past, interrupts)
            except BaseException as error:
                stopped = isinstance(error, KeyboardInterrupt | SystemExit)
                reason = "Interrupted." if stopped else str(error) or repr(error)
                tally.facts |= {"state": "stopped" if stopped else "failed", "reason": reason}
                with contextlib.suppress(QfleetError):  # a full disk may be the very cause
                    scribe.status()
                raise
            tally.facts |= ending._asdict()
            scribe.status()

    def _coordinate(
        self, tally: Tally, scribe: Scribe, past: Past, interrupts: Interrupts
    ) -> Ending:
        with contextlib.ExitStack() as stack:
            stack.callback(scribe.finish_saving)
            fleet = self._open_fleet(stack, tally, scribe)
            stack.callback(fleet.close)
            interrupts.listen()
            for warning in (*past.warnings, *summary.warnings(self.plan)):
                scribe.event(warning)
            replay = self.run.path / "replay"
            roster = Roster(self.plan, fleet, tally, scribe, replay, past.checkpoint)
            scaler = Scaler(self.plan, fleet, roster, tally, scribe)
            return Coordinator(
                self.plan, self.run, tally, scribe, roster, scaler, interrupts, self.started
            ).run()

    def _open_fleet(self, stack: contextlib.ExitStack, tally: Tally, scribe: Scribe) -> Fleet:
        config = self.plan.config
        if config.in_process:
            from qfleet.fleet.local import LocalFleet

            return LocalFleet(self.plan)
        session = self.cluster or stack.enter_context(
            ray_session.private(config.dashboard, gpus=int(config.device == "cuda"))
        )
        tally.facts |= {"dashboard_url": session.dashboard_url, "token_path": session.token_path}
        from qfleet.fleet.ray_fleet import RayFleet
        from qfleet.monitoring.ray_events import RayEvents
        from qfleet.monitoring.ray_metrics import RayMetrics

        events = RayEvents(self.run.path.name, config)
        scribe.on_status.append(events.show_status)
        scribe.on_record.append(events.show_record)
        publish = RayMetrics(self.run.path.name).publish
        scribe.on_status.append(publish)
        stack.callback(scribe.on_status.remove, publish)  # the last status comes after Ray's end
        return RayFleet(self.plan, session, self.run)
