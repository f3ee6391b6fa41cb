"""What holds a run back, and how many actors it needs, from who waits for whom."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from qfleet.coordination.role_state import RoleState
from qfleet.status_view import count

_STAGES = {"actor": "actors", "shard": "replay", "learner": "learner"}
_NOTABLE = 0.2  # a share of waiting time


class Diagnosis(NamedTuple):
    stage: str | None  # actors, replay or learner
    advice: str


def diagnose(roles: Sequence[RoleState], paced: bool) -> Diagnosis:
    """A role that makes no progress is named first, whatever else there is to say."""
    stuck = sorted((r for r in roles if r.stuck), key=lambda r: (r.kind == "actor", -r.stalled))
    learner, shards, actors = (
        [r for r in roles if r.kind == k] for k in ("learner", "shard", "actor")
    )
    usual = _diagnose(learner[0], shards, actors, paced)
    if not stuck:
        return usual
    others = f" (and {count(len(stuck) - 1, 'other role')})" * (len(stuck) > 1)
    stall = f"{stuck[0].name} {stuck[0].stall()}{others}"
    for kind in ("learner", "shard"):
        if any(role.kind == kind for role in stuck):
            return Diagnosis(_STAGES[kind], stall)
    if any(role.kind == "actor" for role in stuck) and usual.stage in ("actors", None):
        return Diagnosis("actors", stall)  # more actors are not the cure
    return Diagnosis(usual.stage, f"{usual.advice}; {stall}")


def _diagnose(
    learner: RoleState, shards: Sequence[RoleState], actors: Sequence[RoleState], paced: bool
) -> Diagnosis:
    playing = [actor for actor in actors if actor.pid and not actor.stuck]
    for role in (learner, *shards, *(() if playing else actors)):
        if role.pid is None:
            return Diagnosis(None, f"{role.name} is starting")
    if not playing:
        return Diagnosis("actors", "no actor plays")
    if learner.waiting("turn"):
        return _diagnose_turns([learner, *shards, *actors])
    if not learner.counters.get("updates"):
        return Diagnosis("actors", "the replay is filling: learning starts after the warm-up")

    for_actors, for_replay = learner.waiting("actors"), learner.waiting("replay")
    shard_busy = max(1 - shard.waiting() for shard in shards)
    if for_replay > max(_NOTABLE, for_actors) or (shard_busy > 0.8 and for_actors > _NOTABLE):
        waits = f"the learner waits {for_actors + for_replay:.0%} of the time"
        return Diagnosis("replay", f"{waits}, held up by the replay: add shards")
    if for_actors > _NOTABLE:
        more = max(1, math.ceil(_needed(learner, playing)) - len(playing))
        waits = f"the learner waits {for_actors:.0%} of the time"
        if coming := sum(actor.pid is None for actor in actors):
            return Diagnosis("actors", f"{waits}, with {count(coming, 'actor')} still to start")
        return Diagnosis("actors", f"{waits}: add about {count(more, 'actor')}")
    if not paced:
        return Diagnosis("learner", "no ratio is set and the learner is busy: actors run free")
    if _asleep(playing) < _NOTABLE:
        return Diagnosis("learner", "it is busy and so are the actors: the fleet is in balance")
    waits = f"the actors wait {_asleep(playing):.0%} of the time"
    return Diagnosis("learner", f"{waits}: use a faster device, or lower samples_per_insert")


def _diagnose_turns(roles: Sequence[RoleState]) -> Diagnosis:
    shares = dict.fromkeys(_STAGES.values(), 0.0)
    for role in roles:
        shares[_STAGES[role.kind]] += 1 - role.waiting()
    stage = max(shares, key=shares.__getitem__)
    return Diagnosis(stage, f"{shares[stage]:.0%} of the time goes there; on Ray the roles overlap")


def right_size(learner: RoleState, actors: Sequence[RoleState], limit: int) -> int:
    """Grow while the learner starves and shrink while actors sleep, with a dead band between."""
    now = len(actors)
    if learner.waiting("actors") > 0.1 and _asleep(actors) < 0.3:
        return max(now, min(limit, 4 * now, math.ceil(1.1 * _needed(learner, actors))))
    if learner.waiting("actors") < 0.05 and _asleep(actors) > 0.5:
        return max(1, min(now, math.ceil(1.4 * now * (1 - _asleep(actors)))))
    return now


def _needed(learner: RoleState, actors: Sequence[RoleState]) -> float:
    return len(actors) / max(0.02, 1 - learner.waiting("actors"))


def _asleep(actors: Sequence[RoleState]) -> float:
    return fmean([actor.waiting("credit") for actor in actors] or [0.0])
