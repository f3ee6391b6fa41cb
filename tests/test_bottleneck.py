"""From waiting times to advice, and to the size of an `auto` fleet."""

import pytest

from qfleet.coordination.bottleneck import diagnose, right_size
from qfleet.coordination.role_state import RoleState
from qfleet.fleet.base import WORK, Reported
from qfleet_core.roles import Report


def role(kind, **shares):
    role = RoleState(kind, kind, 0, pid=1)
    for seconds in (1, 5):
        waits = {reason: share * seconds for reason, share in shares.items()}
        role.hear(Reported(kind, Report({WORK[kind]: 100 * seconds}), seconds, waits))
    return role


@pytest.mark.parametrize(
    ("learner", "idle_shard", "asleep", "stage", "advice"),
    [
        (
            {"actors": 0.62},
            0.9,
            0,
            "actors",
            "the learner waits 62% of the time: add about 10 actors",
        ),
        ({"replay": 0.5}, 0.9, 0.5, "replay", "add shards"),
        ({"actors": 0.5}, 0.1, 0.5, "replay", "add shards"),
        ({}, 0.9, 0.7, "learner", "the actors wait 70% of the time"),
        ({"actors": 0.05}, 0.9, 0.05, "learner", "in balance"),
    ],
)
def test_the_stage_that_others_wait_for_is_named(learner, idle_shard, asleep, stage, advice):
    shards, actors = [role("shard", requests=idle_shard)], [role("actor", credit=asleep)] * 6
    diagnosis = diagnose([role("learner", **learner), *shards, *actors], paced=True)
    assert diagnosis.stage == stage
    assert advice in diagnosis.advice


def test_a_stuck_actor_is_named_in_place_of_the_advice_to_add_more():
    stuck = role("actor")
    stuck.stalled, stuck.stalled_where = 12, "in step"
    others = [role("learner", actors=0.9), role("shard", requests=1), role("actor")]
    advice = "actor has made no progress for 12 s, in step"
    assert diagnose([*others, stuck], paced=True) == ("actors", advice)


@pytest.mark.parametrize("start", [1, 5, 64])
@pytest.mark.parametrize(("needed", "limit"), [(0.3, 100), (12, 100), (500, 100)])
def test_an_auto_fleet_settles_near_what_the_learner_needs(start, needed, limit):
    sizes = [start]
    for _ in range(8):
        supply = sizes[-1] / needed
        actors = [role("actor", credit=max(0, 1 - 1 / supply))] * sizes[-1]
        sizes.append(right_size(role("learner", actors=max(0, 1 - supply)), actors, limit))
    assert sizes[-1] == sizes[-2]
    assert min(limit, 0.9 * needed) <= sizes[-1] <= min(limit, max(1, 2 * needed))
