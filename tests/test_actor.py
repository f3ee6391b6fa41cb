"""What a real actor sends, checked against what its environments did."""

import dataclasses

import numpy as np
import pytest

from probes import NUMBERS, Numbered, answer, decode, plan_for
from qfleet_actors import exploration
from qfleet_actors.actor import Actor
from qfleet_actors.envs.base import Outcome
from qfleet_actors.envs.batch import EnvBatch
from qfleet_actors.inference import Inference
from qfleet_actors.nstep_buffer import NStepBuffer
from qfleet_core.agent.network import QNetwork
from qfleet_core.data.spec import Spec
from qfleet_core.data.transitions import Transitions
from qfleet_core.roles import REPEATABLE, Directive
from qfleet_core.settings.config import Config
from qfleet_replay.protocol import Ack
from qfleet_replay.transport import LocalLinks, LocalPort
from qfleet_replay.writer import Writer


def make_actor(plan, network=None):
    weights = (network or QNetwork(plan.config, plan.spec)).weights(0)
    return Actor(
        plan.config,
        plan.spec,
        0,
        lambda: weights,
        Writer(LocalLinks()),
        np.random.default_rng(0),
        REPEATABLE,
    )


def play(plan, turns, network=None):
    """The Insert messages of an actor that plays and then finishes."""
    port, sent = LocalPort(), []
    actor = make_actor(plan, network)
    for turn in range(turns + 1):
        actor.direct(Directive(shards=(port,), finish=turn == turns))
        actor.step()
        while received := port.receive():
            sent.append(received[1])
            port.send(received[0], Ack(received[1].ticket))
    assert actor.report().done
    return sent


@pytest.mark.parametrize("segment_steps", [1, 3, 16])
@pytest.mark.parametrize("n", [1, 5])
def test_each_step_is_sent_once_with_its_own_return_and_discount(n, segment_steps):
    gamma, turns = 0.9, 60
    plan = plan_for(Numbered, n_step=n, gamma=gamma, segment_steps=segment_steps, preset="cartpole")
    sent, seen = play(plan, turns), set()
    for message in sent:
        message.segment.check(plan.spec)
        observations = decode(message.segment, plan.spec).astype(int).tolist()
        for row, (env, episode, t), after in zip(message.segment.rows, *observations, strict=True):
            length, steps = Numbered.length(env, episode), int(row["steps"])
            assert after == [env, episode, t + steps]  # never the next episode's first
            assert steps == min(n, length - t) or (message.last and steps < n)
            assert row["reward"] == pytest.approx(sum(gamma**k * (t + k + 1) for k in range(steps)))
            terminal = t + steps == length and episode % 2 == 0
            assert row["discount"] == pytest.approx(0 if terminal else gamma**steps)
            seen.add((env, episode, t))
    assert len(seen) == sum(len(m.segment) for m in sent) == turns * plan.config.envs_per_actor


def test_first_priorities_are_the_actors_td_errors():
    plan = plan_for(Numbered, n_step=3, first_priority="td", segment_steps=8)
    network, checked = QNetwork(plan.config, plan.spec), 0
    for message in play(plan, 40, network)[:-1]:
        rows, (before, after) = message.segment.rows, decode(message.segment, plan.spec)
        q_tm1, q_t = Inference(network)(before), Inference(network)(after)
        taken = q_tm1[np.arange(len(rows)), rows["action"]]
        errors = np.abs(rows["reward"] + rows["discount"] * q_t.max(1) - taken)
        truncated = [t == Numbered.length(e, n) and n % 2 == 1 for e, n, t in after.astype(int)]
        known = ~np.array(truncated)
        np.testing.assert_allclose(message.priorities[known], errors[known], atol=1e-4)
        checked += known.sum()
    assert checked > 100


def test_a_return_can_end_before_an_exploring_action():
    buffer = NStepBuffer(NUMBERS, gamma=0.5, n_step=3, greedy_only=True)
    buffer.begin(np.float32([0]))
    for t, greedy in enumerate([False, True, True, True, False, False, True]):
        buffer.add(0, Outcome(np.float32([t + 1]), 8, 8, False, False), q_taken=greedy, q_best=1)
    segment = Transitions.join([buffer.cut(7)[:2]])
    assert segment.rows["steps"].tolist() == [3, 3, 2, 1, 1, 2, 1]
    assert segment.rows["reward"].tolist() == [14, 14, 12, 8, 8, 12, 8]
    assert decode(segment, NUMBERS)[1, :, 0].tolist() == [3, 4, 4, 4, 5, 7, 7]


class Flicker:
    """Stacked frames, in episodes so short that most stacks touch an episode's edge."""

    spec = Spec("atari", (4, 10, 10), "uint8", actions=2, stack=4)

    def __init__(self, rng):
        self.rng, self.frame = rng, np.zeros((10, 10), np.uint8)

    def reset(self):
        self.frame = self.frame.copy()
        self.frame[tuple(self.rng.integers(10, size=2))] = self.rng.integers(1, 256)
        return self.frame

    def step(self, action):
        terminal, truncated = self.rng.random(2) < 0.12
        return Outcome(self.reset(), 0, 0, terminal, terminal or truncated)


@pytest.mark.parametrize("seed", range(10))
def test_each_stack_equals_what_the_actor_saw(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr("qfleet_actors.envs.batch.make_env", lambda *_: Flicker(rng))
    envs = EnvBatch(Config(env=""), Flicker.spec, range(1), rng)
    buffer = NStepBuffer(Flicker.spec, 0.9, n_step=3)
    saw, saw_next, cuts = [], [], []
    buffer.begin(answer(envs))
    for _ in range(300):
        saw.append(envs.observations[0].copy())
        outcome = answer(envs, 0)
        saw_next.append(envs.observations[0].copy())
        buffer.add(0, outcome, 0, 0)
        if outcome.over:
            buffer.begin(answer(envs))
        if len(buffer) > 2 and rng.random() < 0.05:
            cuts.append(buffer.cut(len(buffer) - 2)[:2])
    segment = Transitions.join([*cuts, buffer.cut(len(buffer))[:2]])
    before, after = decode(segment, Flicker.spec)
    np.testing.assert_array_equal(before, saw)
    np.testing.assert_array_equal(
        after, np.array(saw_next)[np.arange(300) + segment.rows["steps"] - 1]
    )


@pytest.mark.parametrize(("actors", "envs"), [(1, 1), (1, 8), (8, 4), (3, 2)])
def test_the_ladder_deals_each_rung_once(actors, envs):
    config = plan_for(Numbered, exploration="ladder", envs_per_actor=envs).config
    dealt = [e for actor in range(actors) for e in exploration.epsilons(config, actor, actors, 0)]
    np.testing.assert_allclose(sorted(dealt)[::-1], 0.4 ** np.linspace(1, 8, actors * envs))


def test_epsilon_follows_the_whole_fleets_steps():
    plan = plan_for(Numbered, epsilon_steps=1000, epsilon_final=0.1, envs_per_actor=5)
    actor = make_actor(plan)
    directive = Directive(actors=200, playing=4, steps=480)
    actor.direct(directive)
    actor.step()  # 5 steps here stand for 20 in the fleet
    assert actor.report().gauges["epsilon"] == pytest.approx(0.55)
    actor.direct(dataclasses.replace(directive, steps=5000))
    assert actor.report().gauges["epsilon"] == pytest.approx(0.1)


def test_epsilon_is_the_share_of_uniformly_random_actions():
    q = np.tile([0.0, 0.0, 1.0, 0.0], (40_000, 1))
    actions = exploration.choose(q, [0.2] * len(q), np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(actions) / len(q), [0.05, 0.05, 0.85, 0.05], atol=0.006)
