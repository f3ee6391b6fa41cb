"""Training from Python. The command line calls the same two functions."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
import re
import secrets
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qfleet.checkpoints import Checkpoints
from qfleet.coordination.driver import Driver, Past
from qfleet.coordination.run_writer import Listener
from qfleet.fleet import ray_session
from qfleet.planning import changes, hardware, rules, stored_config
from qfleet.planning.plan import Plan, make_plan
from qfleet.run import Run
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically
from qfleet_core.roles import RatioOrigin
from qfleet_core.settings import config_file
from qfleet_core.settings.config import ARGUMENTS, CODE, Code, Config, overlay
from qfleet_learner.checkpoint import Checkpoint

Target = Code | Config | os.PathLike[str]

_CODE = (*CODE, *ARGUMENTS)
# A cluster's fleet and GPU would not fit the machine on which its run goes on.
_OFF_THE_CLUSTER = {"address": None, "actors": "auto", "device": "auto"}
_LIBRARIES = ("qfleet", "torch", "ray", "gymnasium", "ale-py", "numpy")


@dataclasses.dataclass(frozen=True)
class Slot:
    """What a sweep gives one of its runs, in place of all that the run would find."""

    hardware: hardware.Hardware
    session: ray_session.Session | None  # of the Ray that this process has joined


def train(
    target: Target,
    /,
    *,
    callback: Listener | None = None,
    progress: bool = True,
    _slot: Slot | None = None,
    **settings: Any,
) -> Run:
    """Train an agent, and return its run when that has finished or was stopped.

    `target` is an environment (a name or a factory), a Config or a YAML file. `settings` are
    fields of Config, and go on top. `callback` gets each record of metrics.jsonl as it is written.
    """
    started = time.monotonic()
    config, inherited = layered(target, settings)
    run = Run(config.out or _new_folder(config))
    run.require_unused()
    first = _weights_to_start_from(config.from_run) if config.from_run else None
    with _planned(config, inherited, _slot) as (plan, cluster), run.claim():
        run.require_unused()
        run.write_about(id=secrets.token_hex(8), spec=dataclasses.asdict(plan.spec), **_versions())
        _write_config(run, plan.stored)
        if first:  # the run needs its source no longer
            Checkpoints(run).save(0, first)
        Driver(plan, run, cluster, started, callback, progress).drive(Past(checkpoint=first))
    return run


def resume(
    run: str | os.PathLike[str],
    *,
    callback: Listener | None = None,
    progress: bool = True,
    _slot: Slot | None = None,
    **settings: Any,
) -> Run:
    """Go on with a run. A new budget replaces the old one. So may any setting that fits."""
    started, run = time.monotonic(), Run(run)
    before = stored_config.completed(run.settings())
    Config(**{"env": ""} | settings)  # a mistake in them comes first
    settings = {key: value for key, value in overlay(before, settings).items() if key in settings}
    changes.require_resumable(before, settings)
    stored = dict(before)
    if "eval_share" in settings:
        stored["eval_every"] = None
    if new_budget := bool(settings.keys() & set(rules.BUDGET)):
        stored |= dict.fromkeys(rules.BUDGET)
    if settings.get("address"):
        stored["in_process"] = False
    if stored["address"] and (settings.get("in_process") or not settings.get("address", True)):
        stored |= _OFF_THE_CLUSTER
    config = stored_config.restore(stored | settings, needed=_CODE)
    with run.claim(), contextlib.ExitStack() as stack:
        past = _past(run)
        if _slot:  # it gets what is left of its budget, if only for the final evaluation
            past = dataclasses.replace(past, spent_seconds=past.status.get("wall_seconds", 0.0))
        else:
            _require_budget_left(config, past.status, new_budget)
        inherited = stored.keys() - settings.keys()
        try:
            plan, cluster = stack.enter_context(_planned(config, inherited, _slot, run.spec()))
        except ray_session.NoCluster as error:
            if "address" in settings:
                raise
            note = f"{str(error).splitlines()[0].rstrip('.')}. The run goes on on this machine."
            past = dataclasses.replace(past, warnings=(*past.warnings, note))
            here = config.replace(**_OFF_THE_CLUSTER | settings)
            plan, cluster = stack.enter_context(_planned(here, inherited, spec=run.spec()))
        if past.status["updates"] and changes.moves_the_ratio(before, settings):
            run.write_about(**run.about() | {"ratio_origin": _origin(run, past, before)._asdict()})
        _write_config(run, plan.stored)
        events = changes.events(before, plan.stored)
        past = dataclasses.replace(past, warnings=(*past.warnings, *events))
        Driver(plan, run, cluster, started, callback, progress).drive(past)
    return run


def plan_only(target: Target, /, **settings: Any) -> Plan:
    """What `train` would do. It starts and writes nothing."""
    with _planned(*layered(target, settings)) as (plan, _):
        return plan


def layered(target: Target, settings: dict[str, Any]) -> tuple[Config, set[str]]:
    """The target's settings under the caller's, and those of the target's that may fall void."""
    settings = settings | {
        key: os.fspath(settings[key])
        for key in ("out", "from_run")
        if isinstance(settings.get(key), os.PathLike)
    }
    if isinstance(target, Config):
        below = target.given()
    elif isinstance(target, os.PathLike) or str(target).lower().endswith(config_file.SUFFIXES):
        below = config_file.read(Path(str(target)).expanduser())
        stored_config.restore(below | settings, needed=_CODE)
    else:
        below = {"env": target}
    asked, inherited = overlay(below, settings), rules.dependents(settings) - settings.keys()
    if not (source := Config(**asked).from_run):
        return Config(**asked), inherited
    run = Run(source)
    handed = changes.for_fine_tuning(run.settings(), run.status()["updates"], asked)
    asked["from_run"] = str(run.path.resolve())
    config = stored_config.restore(overlay(handed, asked), needed=_CODE)
    return config, inherited | changes.unchanged(handed, asked)


def _weights_to_start_from(source: str) -> Checkpoint:
    weights = Checkpoints(Run(source)).pick(None, warnings.warn).weights()
    return Checkpoint.of(dataclasses.replace(weights, version=0))


def _origin(run: Run, past: Past, before: dict[str, Any]) -> RatioOrigin:
    """A new replay ratio holds from here on. Over the whole run it would start with a debt."""
    updates = past.status["updates"]
    samples = run.ratio_origin().samples_by(updates, before["batch_size"])
    return RatioOrigin(past.status["inserts"], updates, samples)


@contextlib.contextmanager
def _planned(
    config: Config, inherited: set[str], slot: Slot | None = None, spec: Spec | None = None
) -> Iterator[tuple[Plan, ray_session.Session | None]]:
    if slot:
        yield make_plan(config, slot.hardware, inherited, spec), slot.session
    elif config.in_process or not ray_session.has_cluster(config.address):
        here = hardware.this_machine(config.device, config.in_process)
        yield make_plan(config, here, inherited, spec), None
    else:
        with ray_session.joined(config.address) as cluster:
            from qfleet.fleet.ray_cluster import cluster_hardware

            yield make_plan(config, cluster_hardware(config.device), inherited, spec), cluster


def _new_folder(config: Config) -> Path:
    env = config.env if isinstance(config.env, str) else getattr(config.env, "__name__", "env")
    name = re.sub(r"[^\w-]+", "-", re.split("[/:]", env)[-1]).strip("-")[:40]
    return Path("runs") / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def _versions() -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"versions": versions | {"python": platform.python_version()}}


def _write_config(run: Run, stored: dict[str, Any]) -> None:
    write_atomically(run.path / "config.yaml", config_file.dump(stored).encode())


def _past(run: Run) -> Past:
    notes: list[str] = []
    checkpoint = Checkpoints(run).latest(notes.append, set_aside=True)
    try:
        status = run.status()  # newer than the checkpoint, as the saved replay is
    except QfleetError as error:
        notes.append(f"{error} The counters go on from the checkpoint.")
        status = checkpoint.facts if checkpoint else {}
    updates = checkpoint.updates if checkpoint else 0
    records = (record for record in run.metrics() if record.get("kind") == "train")
    scores = tuple(score for record in records for score in record["scores"])
    return Past(status | {"updates": updates}, checkpoint, scores, tuple(notes))


def _require_budget_left(config: Config, status: dict[str, Any], new_budget: bool) -> None:
    finished = status.get("state") == "finished"
    for counter in ("steps", "episodes") if finished or new_budget else ():
        limit = getattr(config, counter)
        if limit and status.get(counter, 0) >= limit:
            raise QfleetError(
                f"The run already has {status[counter]:,} {counter}. "
                f"--{counter} is the run's total, so give a larger one."
            )
    if finished and not new_budget:
        raise QfleetError(f"The run has finished. {status['reason']} Give it a new budget.")
