"""What sweep.json says of a sweep's runs, and how a later command may add to them."""

import json
import re
from dataclasses import dataclass
from typing import Any

from qfleet.run import Run
from qfleet.sweeps import grid
from qfleet.sweeps.folder import Sweep
from qfleet.sweeps.grid import Grid, Variant
from qfleet.sweeps.view import group_label
from qfleet_core.errors import QfleetError

_NAME_BYTES = 150
# These say where a run trains, so a later command may change them.
PLACEMENT = {"actors", "shards", "device", "address", "in_process", "learner_threads"}


@dataclass(frozen=True)
class Member:
    run: Run
    variant: Variant
    seed: int


def extended(sweep: Sweep, asked: Grid) -> tuple[dict[str, Any], list[Member]]:
    """The manifest with the grid's new runs in it, and all the runs of the grid."""
    new: dict[str, Any] = {"settings": asked.settings, "vary": sorted(asked.variants[0].values)}
    own = {variant.target: _own_settings(variant, asked) for variant in asked.variants}
    old = sweep.about() if sweep.exists() else _first(sweep) | new
    timed = any(variant.config.time for variant in asked.variants)
    _require_same(sweep, old["settings"], new["settings"], timed)
    _require_same(sweep, {"--vary": old["vary"]}, {"--vary": new["vary"]}, timed)
    for target in own.keys() & old["targets"].keys():
        _require_same(sweep, old["targets"][target], own[target], timed)

    runs, members = dict(old["runs"]), []
    names = {_identity(entry): name for name, entry in runs.items()}
    for variant in asked.variants:
        for seed in asked.seeds:
            entry = {"target": variant.target, "values": variant.values, "seed": seed}
            if not (name := names.get(_identity(entry))):
                name = _free_name(variant, seed, runs)
                Run(sweep.path / name).require_unused()
                runs[name] = entry
            members.append(Member(Run(sweep.path / name), variant, seed))
    grid.require_size(len(runs))
    return old | new | {"targets": old["targets"] | own, "runs": runs}, members


def _first(sweep: Sweep) -> dict[str, Any]:
    sweep.require_no_other_kind()
    for path in sweep.path.glob("*/run.json"):  # a report would count it in
        raise QfleetError(f"{path.parent} is a run of no sweep. Choose another --out.")
    return {"targets": {}, "runs": {}}


def _own_settings(variant: Variant, asked: Grid) -> dict[str, Any]:
    """Those from the target's file, which may have been edited since the last command."""
    others = {"env", "seed", "out", *asked.settings, *grid.flat(variant.values), *variant.values}
    return {k: v for k, v in grid.flat(variant.config.given()).items() if k not in others}


def _require_same(sweep: Sweep, old: dict[str, Any], new: dict[str, Any], timed: bool) -> None:
    """With a time budget, the hardware is part of the experiment."""
    free = {"address", "dashboard"} | (set() if timed else PLACEMENT)
    for key in sorted((old | new).keys() - free):
        before, now = (
            json.dumps(s[key], sort_keys=True) if key in s else "unset" for s in (old, new)
        )
        if before != now:
            raise QfleetError(
                f"In the sweep in {sweep.path}, {key} is {before}, not {now}. It can take more "
                "targets, seeds and values; for other settings, choose another --out."
            )


def _identity(entry: dict[str, Any]) -> str:
    return json.dumps([entry["target"], entry["values"], entry["seed"]], sort_keys=True)


def _free_name(variant: Variant, seed: int, taken: dict[str, Any]) -> str:
    """It is for people to read. Two variants can come to one name, and the manifest tells which."""
    target = re.sub(r"\.(py|ya?ml)\b", "", variant.target.rpartition("/")[2])
    label = f"{target} {group_label(variant.values)}".strip().replace(" ", "_")
    safe = re.sub(r"[^\w.=+-]+", "-", re.sub(r'[\[\]"]', "", label))
    stem = safe.encode()[:_NAME_BYTES].decode(errors="ignore").strip("-.") or "run"
    name, number = f"{stem}_seed={seed}", 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}_seed={seed}"
    return name
