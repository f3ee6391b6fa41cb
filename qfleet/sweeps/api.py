"""A sweep from its check to its end."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import gymnasium

from qfleet import api
from qfleet.coordination.signals import Interrupts
from qfleet.fleet import ray_session
from qfleet.planning import summary
from qfleet.planning.hardware import Hardware
from qfleet.planning.plan import Plan, make_plan
from qfleet.run import Run
from qfleet.status_view import count, dashboard
from qfleet.sweeps import manifest, packing, view, worker
from qfleet.sweeps.folder import Sweep
from qfleet.sweeps.grid import Variant, make_grid
from qfleet.sweeps.job import Job, pickled
from qfleet.sweeps.manifest import Member
from qfleet.sweeps.packing import Capacity, Packing
from qfleet.sweeps.pool import Pool
from qfleet.sweeps.progress import SweepProgress
from qfleet_core.errors import QfleetError

_FAILURES_NAMED = 5
_CHECKED_IN_SILENCE = 20


class RunsFailed(QfleetError):
    def __init__(self, message: str, runs: list[Run] | None = None) -> None:
        super().__init__(message)
        self.runs = runs or []  # all of the sweep's, as `sweep` would have returned them


def sweep(
    targets: api.Target | Iterable[api.Target],
    /,
    *,
    out: str | os.PathLike[str],
    seeds: int | Iterable[int] = 1,
    vary: Mapping[str, Iterable[Any]] | None = None,
    parallel: int | None = None,
    progress: bool = True,
    dry_run: bool = False,
    **settings: Any,
) -> list[Run]:
    """Train each target with each combination of the values in `vary`, once for each seed.

    Returns the runs by target, then by values, then by seed, when all have ended or the sweep was
    stopped. The same call again goes on with those that are unfinished. If some fail, the others
    go on, and a QfleetError at the end names them and has all the runs as `runs`.
    """
    if parallel is not None and (type(parallel) is not int or parallel < 1):
        raise QfleetError(f"parallel is a count of runs, at least 1, not {parallel!r:.60}.")
    if not os.fspath(out):
        raise QfleetError("out must name the sweep's folder.")
    folder, grid = Sweep(out), make_grid(targets, seeds, vary or {}, settings)
    about, members = manifest.extended(folder, grid)
    runs = [member.run for member in members]
    left = [member for member in members if not _is_done(folder, about, member.run)]
    # Seed by seed, so that a sweep that is cut short has something of every group.
    left.sort(key=lambda member: grid.seeds.index(member.seed))
    display = SweepProgress(folder, shown=progress or dry_run)
    if left:
        with _packed(about, left, parallel, display) as (plans, packed, capacity):
            how = packed.describe([variant.config for variant in plans])
            opening = f"Training {len(left):,} of {count(len(runs), 'run')}, {how}."
            if dry_run:
                display.say("\n  ".join([opening, *(member.run.path.name for member in left)]))
                return runs
            with folder.claim(), display:
                if manifest.extended(folder, grid)[0] != about:
                    raise QfleetError(f"Another command has just changed {folder.path}. Try again.")
                jobs = _enrol(folder, about, left, plans, packed)
                display.say(f"{opening}\nSweep folder: {folder.path}")
                _train(folder, about, jobs, packed, capacity, display)
    status = folder.status()
    display.say("\n".join([*view.summary(status, len(status["best"]))[1:], view.ending(status)]))
    _raise_failures(status, runs)
    return runs


def _is_done(folder: Sweep, about: dict[str, Any], run: Run) -> bool:
    return bool(folder.row(run.path.name, about["runs"][run.path.name])["state"] == "finished")


@contextlib.contextmanager
def _packed(
    about: dict[str, Any], members: list[Member], parallel: int | None, display: SweepProgress
) -> Iterator[tuple[dict[Variant, Plan], Packing, Capacity]]:
    """A cluster stays joined for as long as this lasts."""
    configs = [variant.config for variant in {member.variant for member in members}]
    with packing.survey(configs) as capacity:
        if len(configs) > _CHECKED_IN_SILENCE:
            display.say(f"Checking {len(configs):,} combinations of target and settings.")
        plans = _checked(members, capacity.hardware)
        before = Packing(**about["packing"]) if "packing" in about else None
        pairs = [(variant.config, plan) for variant, plan in plans.items()]
        packed = packing.pack(pairs, len(members), capacity, parallel, before)
        for warning in summary.warnings(pairs[0][1]):
            display.say(warning)
        yield plans, packed, capacity


def _checked(members: list[Member], hardware: Hardware) -> dict[Variant, Plan]:
    """One plan stands for all the seeds of a variant."""
    plans = {}
    for variant, member in {member.variant: member for member in members}.items():
        try:
            config = variant.config.replace(seed=member.seed)
            plans[variant] = make_plan(config, hardware, variant.inherited)
            pickled(_job(member, {}))
        except Exception as error:  # also from the user's code, which a bad value may have reached
            label = f"{variant.target} {view.group_label(variant.values)}".strip()
            raise QfleetError(f"{label}: {' '.join(worker.describe(error).split())}") from error
    return plans


def _enrol(
    folder: Sweep,
    about: dict[str, Any],
    members: list[Member],
    plans: dict[Variant, Plan],
    packed: Packing,
) -> list[Job]:
    """Writes the manifest, with what `status` needs of each run's settings."""
    jobs = []
    for member in members:
        plan = plans[member.variant]
        about["runs"][member.run.path.name] |= {
            "budget": {key: getattr(plan.config, key) for key in ("steps", "episodes", "time")},
            "evaluated": bool(plan.config.eval_share),
            "failure": None,
        }
        jobs.append(_job(member, packed.settings_for(member.variant.config, plan)))
    about["packing"] = dataclasses.asdict(packed)
    folder.write_about(**about)
    return jobs


def _job(member: Member, placement: dict[str, Any]) -> Job:
    config = member.variant.config
    registered = gymnasium.registry.get(config.env) if isinstance(config.env, str) else None
    settings = member.variant.explicit | placement | {"seed": member.seed}
    return Job(member.run, config, settings, registered)


def _train(
    folder: Sweep,
    about: dict[str, Any],
    jobs: list[Job],
    packed: Packing,
    capacity: Capacity,
    display: SweepProgress,
) -> None:
    with contextlib.ExitStack() as stack:
        interrupts = stack.enter_context(Interrupts())
        session, address = capacity.cluster, None
        if not all(job.settings["in_process"] for job in jobs):
            wanted = all(job.config.dashboard for job in jobs)
            session = session or stack.enter_context(ray_session.private(wanted, capacity.gpus))
            address = ray_session.current_address()
            interrupts.listen()
            if session.dashboard_url:
                display.say(f"Ray dashboard: {dashboard(dataclasses.asdict(session))}")
        pool = Pool(packed.at_once, api.Slot(packed.part_of(capacity.hardware), session), address)
        stack.callback(pool.close)
        for ended in pool.work(
            jobs,
            done=lambda run: _is_done(folder, about, run),
            stopping=lambda: interrupts() or folder.take_request("stop") is not None,
        ):
            if ended:
                name, failure = ended[0].path.name, ended[1]
                if failure:  # its own folder cannot tell of a crash, nor of a failure to begin
                    about["runs"][name]["failure"] = failure
                    folder.write_about(**about)
                display.show_end_of(folder.row(name, about["runs"][name]))
            display.tick()


def _raise_failures(status: dict[str, Any], runs: list[Run]) -> None:
    ours = {run.path.name for run in runs}  # an earlier command may have had others
    if failed := [r for r in status["runs"] if r["state"] == "failed" and r["name"] in ours]:
        more = len(failed) - _FAILURES_NAMED
        names = ", ".join(row["name"] for row in failed[:_FAILURES_NAMED])
        names += f" and {more:,} more" * (more > 0)
        why = view.first_line(failed[0]["reason"])
        raise RunsFailed(
            f"{len(failed):,} of {count(len(runs), 'run')} failed: {names}. {why}", runs
        )
