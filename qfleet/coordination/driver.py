"""Carries out a plan in a run folder: sets everything up, and takes it down however it ends."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from qfleet.coordination.coordinator import Coordinator, Ending
from qfleet.coordination.run_stats import RunStats
from qfleet.coordination.run_writer import Listener, RunWriter
from qfleet.coordination.scaling import Scaler
from qfleet.coordination.signals import Interrupts
from qfleet.coordination.supervisor import Supervisor
from qfleet.fleet import ray_session
from qfleet.fleet.base import Fleet
from qfleet.monitoring.event_file import EventFile
from qfleet.monitoring.trackers import Trackers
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
    spent_seconds: float = 0.0  # of its time budget


@dataclass(frozen=True)
class Driver:
    plan: Plan
    run: Run
    cluster: ray_session.Session | None  # None for a private Ray, or for no Ray at all
    started: float
    callback: Listener | None
    progress: bool

    def drive(self, past: Past) -> None:
        stats = RunStats(self.plan.config, past.status, past.scores, self.started)
        stats.ratio_origin = self.run.ratio_origin()
        writer = RunWriter(self.run, self.plan.config, stats)
        writer.on_record.append(EventFile(self.run.path).write)
        writer.on_record += [self.callback] if self.callback else []
        with contextlib.ExitStack() as stack:
            interrupts = stack.enter_context(Interrupts())
            if self.progress:
                display = stack.enter_context(Progress(self.plan, self.run))
                writer.on_status.append(display.show_status)
                writer.on_record.append(display.show_record)
            trackers = Trackers(self.run, self.plan.config.trackers, writer.event)
            writer.on_status.append(stack.enter_context(trackers).relay)
            try:
                writer.status()
                ending = self._coordinate(stats, writer, past, interrupts)
            except BaseException as error:
                stopped = isinstance(error, KeyboardInterrupt | SystemExit)
                reason = "Interrupted." if stopped else str(error) or repr(error)
                stats.facts |= {"state": "stopped" if stopped else "failed", "reason": reason}
                with contextlib.suppress(QfleetError):  # a full disk may be the very cause
                    writer.status()
                raise
            stats.facts |= ending._asdict()
            writer.status()

    def _coordinate(
        self, stats: RunStats, writer: RunWriter, past: Past, interrupts: Interrupts
    ) -> Ending:
        with contextlib.ExitStack() as stack:
            stack.callback(writer.finish_saving)
            fleet = self._open_fleet(stack, stats, writer)
            stack.callback(fleet.close)
            interrupts.listen()
            for warning in (*past.warnings, *summary.warnings(self.plan)):
                writer.event(warning)
            replay = self.run.path / "replay"
            supervisor = Supervisor(self.plan, fleet, stats, writer, replay, past.checkpoint)
            scaler = Scaler(self.plan, fleet, supervisor, stats, writer)
            started = self.started - past.spent_seconds
            return Coordinator(
                self.plan, self.run, stats, writer, supervisor, scaler, interrupts, started
            ).run()

    def _open_fleet(self, stack: contextlib.ExitStack, stats: RunStats, writer: RunWriter) -> Fleet:
        config = self.plan.config
        if config.in_process:
            from qfleet.fleet.local import LocalFleet

            return LocalFleet(self.plan)
        session = self.cluster or stack.enter_context(
            ray_session.private(config.dashboard, gpus=int(config.device == "cuda"))
        )
        stats.facts |= {"dashboard_url": session.dashboard_url, "token_path": session.token_path}
        from qfleet.fleet.ray_fleet import RayFleet
        from qfleet.monitoring.ray_events import RayEvents
        from qfleet.monitoring.ray_metrics import RayMetrics

        events = RayEvents(self.run.path.name, config)
        writer.on_status.append(events.show_status)
        writer.on_record.append(events.show_record)
        publish = RayMetrics(self.run.path.name).publish
        writer.on_status.append(publish)
        stack.callback(writer.on_status.remove, publish)  # the last status comes after Ray's end
        return RayFleet(self.plan, session, self.run)
