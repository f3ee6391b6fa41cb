"""When the evaluator plays."""

import numpy as np
import pytest

from probes import plan_for
from qfleet_actors.evaluator import Evaluator
from qfleet_core.agent.network import QNetwork
from qfleet_core.roles import Directive


class Watched:
    def __init__(self, **settings):
        plan = plan_for("MountainCar-v0", eval_share=0.1, **settings)  # games of 200 steps
        self.network = QNetwork(plan.config, plan.spec)
        self.evaluator = Evaluator(
            plan.config, plan.spec, lambda: self.weights, np.random.default_rng(0)
        )
        self.updates = 0

    def plays(self, **directive):
        self.updates += 1
        self.weights = self.network.weights(self.updates)
        self.evaluator.direct(Directive(**directive))
        while self.evaluator.step() is None:
            pass
        return bool(self.evaluator.report().events)


def test_evaluations_keep_to_their_share_of_the_steps():
    run = Watched(steps=10**6)
    played = [run.plays(steps=steps) for steps in (19_000, 20_000, 39_000, 40_000)]
    assert played == [False, True, False, True]


def test_episodes_that_were_cut_off_put_the_next_look_off_by_half_the_run_at_most():
    run = Watched(steps=10**6, eval_max_steps=199)
    assert [run.plays(steps=steps) for steps in (20_000, 29_000, 30_000)] == [True, False, True]


@pytest.mark.parametrize(("wanted", "far", "near"), [(-100, -125, -115), (20, 15, 17)])
def test_a_training_score_near_the_wanted_one_prompts_an_evaluation(wanted, far, near):
    run = Watched(until_score=wanted)
    played = [run.plays(steps=1, latest_score=score) for score in (None, far, near, near)]
    assert played == [False, False, True, True]


@pytest.mark.parametrize(("steps", "evaluated"), [(200_000, 1), (200_001, 2)])
def test_an_evaluation_that_the_run_has_left_far_behind_gives_way(steps, evaluated):
    run = Watched(steps=10**6)
    for version, directive in enumerate([Directive(steps=20_000), Directive(steps=steps)], 1):
        run.weights = run.network.weights(version)
        run.evaluator.direct(directive)
        run.evaluator.step()
    while not (events := run.evaluator.report().events):
        run.evaluator.step()
    assert events[0].weights.version == evaluated
