"""Learning does not depend on the units of rewards or observations."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces

import qfleet
from own_envs import DOORS, STEPS, Quiz, floats, one_hot, picture
from probes import plan_for
from qfleet_core.agent.network import QNetwork
from qfleet_core.agent.running_input import RunningFeatures, RunningPictures
from qfleet_core.data.spec import Part

QUICK = {"steps": 1200, "gamma": 0.5}


def learned(train, settings=QUICK, **quiz):
    factory = functools.partial(Quiz, **quiz)
    return qfleet.load_policy(train(factory, **settings), env=factory)


def test_rewards_and_features_of_any_scale_give_the_same_agent(train):
    def q_values(reward, feature, **settings):
        quiz = {"pay": lambda hit: reward * hit, "show": lambda quiz: feature * one_hot(quiz)}
        random_play = {"epsilon_final": 1, "n_step": 1}
        policy = learned(train, QUICK | random_play | settings, **quiz)
        return np.array([policy.q_values(feature * cue) for cue in np.eye(DOORS)]) / reward

    plain = q_values(1, 1)
    assert plain.argmax(1).tolist() == [0, 1, 2]
    np.testing.assert_allclose(plain.max(1), 1.67, atol=0.3)
    # Powers of two, so that even the rounding is the same.
    np.testing.assert_allclose(q_values(2.0**-20, 2.0**20), plain, rtol=1e-6)
    np.testing.assert_allclose(q_values(2.0**20, 2.0**-20), plain, rtol=1e-6)
    assert np.abs(q_values(2.0**-20, 1, scale_rewards=False) - plain).max() > 1


def table(quiz, shape):
    rows = np.zeros(shape, np.float32)
    rows[..., 0] = quiz.np_random.normal(5e4, 2e3)
    rows[..., -1, 1 : 1 + DOORS] = 0.01 * one_hot(quiz)
    return rows


def codes(quiz):
    grid = np.ones((7, 7, 3), np.uint8)
    grid[quiz.door, 3, 0] = 2
    return grid


AWKWARD = {
    "timestamps": (floats(DOORS, dtype=np.float64), lambda quiz: one_hot(quiz) + np.float64(2e9)),
    "outliers": (
        floats(DOORS),
        lambda quiz: np.append(one_hot(quiz)[:2], 1e12 * (quiz.np_random.random() < 0.02)),
    ),
    "table": (floats(4, 9), lambda quiz: table(quiz, (4, 9))),
    "table_like_a_picture": (floats(10, 8), lambda quiz: table(quiz, (10, 8))),
    "codes_in_a_byte_space": (spaces.Box(0, 255, (7, 7, 3), np.uint8), codes),
    "faint_picture": (spaces.Box(0, 255, (16, 16), np.uint8), lambda quiz: picture(quiz, 16, 1)),
    "unbounded_picture": (floats(1, 32, 32), lambda quiz: picture(quiz, 32, 1e-5)[None]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_observations_are_learned(train, name):
    space, show = AWKWARD[name]
    assert learned(train, space=space, show=show).evaluate(10, seed=0).mean == STEPS


def test_a_range_that_shows_late_becomes_readable():
    rng, layer = np.random.default_rng(0), RunningFeatures(Part("vector", (3,), "float32"))
    early = torch.tensor(rng.normal([7, 0, 5], [2, 1e-6, 0], (500, 3))).float()
    late = early + torch.tensor([0, 1e3, 1e-3]) * torch.from_numpy(rng.integers(3, size=(500, 3)))
    layer.fit(early)
    before = layer(early)
    assert layer(late).abs().amax(0)[1:].tolist() == [10, 1]  # bounded until it is looked at
    layer.widen(late)
    assert torch.equal(layer(early)[:, 0], before[:, 0])
    for feature in layer(late).T[1:]:
        np.testing.assert_allclose(feature.round(decimals=1).unique().abs(), [0, 0.6, 1], atol=0.01)


def test_a_column_in_other_units_gets_its_own_scale_in_a_picture():
    rng = np.random.default_rng(0)
    tables = torch.from_numpy(rng.normal(size=(100, 40, 40)) * np.logspace(6, -6, 40)).float()
    layer = RunningPictures(Part("image", (40, 40), "float32"), (1, 1))
    layer.fit(tables)
    spreads = layer(tables).std((0, 1, 2))
    assert spreads.max() / spreads.min() < 40


def test_a_larger_reward_that_comes_late_leaves_the_q_values_as_they_are():
    plan = plan_for(Quiz, noise=0.5)
    network, states = QNetwork(plan.config, plan.spec).set_noise(False), torch.eye(DOORS)
    untrained = network(states)
    network.head.set_unit(1e-3)
    torch.testing.assert_close(network(states), 1e-3 * untrained)
    network.head.set_unit(50.0)
    torch.testing.assert_close(network(states), 1e-3 * untrained)
    assert network.head.known_unit() == 50


def test_a_loss_of_ones_own_gets_the_environments_units(train):
    rewards = set()

    def loss(batch, online, target):
        rewards.update(batch.r_t.tolist())
        error = qfleet.td.take(online(batch.s_tm1), batch.a_tm1) - batch.r_t
        return error**2, error.abs()

    policy = learned(train, QUICK | {"loss": loss, "n_step": 1}, pay=lambda hit: 1e6 * hit)
    assert rewards == {0, 1e6}
    np.testing.assert_allclose(policy.q_values([0, 1, 0]), [0, 1e6, 0], atol=1e5)


def test_the_papers_presets_keep_their_rules():
    for preset in ("dqn2013", "nature", "apex", "rainbow"):
        config = plan_for(Quiz, preset=preset).config
        assert not config.scale_rewards
        assert not config.normalize
