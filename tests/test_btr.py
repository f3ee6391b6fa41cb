"""IQN, Munchausen targets and the `btr` preset. test_update.py has their sums by hand."""

import math

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

import qfleet
from own_envs import Guarded, Quiz
from probes import plan_for
from qfleet.planning import summary
from qfleet.planning.hardware import Hardware
from qfleet.planning.plan import make_plan
from qfleet.results.export import write_onnx
from qfleet.results.video import write_video
from qfleet_actors import exploration
from qfleet_core.agent import td
from qfleet_core.agent.heads import ScalarHead
from qfleet_core.agent.impala import Impala
from qfleet_core.agent.network import QNetwork
from qfleet_core.data.spec import Spec
from qfleet_core.settings.config import Config

RANDOM_PLAY = {"epsilon_start": 1, "epsilon_final": 1, "warmup": 200, "replay": "uniform"}
QUICK = RANDOM_PLAY | {"batch_size": 32, "samples_per_insert": 8, "target_every": 10}
QUICK |= {"precision": "fp32", "n_step": 1, "hidden": 32}
PICTURES = np.eye(5, dtype=np.uint8)[::2, None, None].repeat(5, 2) * 255  # a stripe for each door


class Doors(Quiz):
    def __init__(self, prize=1.0):
        space = spaces.Box(0, 255, PICTURES.shape[1:], np.uint8)
        super().__init__(space, lambda quiz: PICTURES[quiz.door], lambda hit: prize * hit)


def one_convolution():
    return nn.Sequential(nn.Conv2d(1, 32, 5), nn.ReLU())


# The whole agent


def small_btr(train):
    settings = {"impala_width": 1, "lr": 1e-3, "noise": 0.1, "gamma": 0.5}
    return train(Doors, preset="btr", steps=700, **QUICK | settings)


def test_btr_learns_from_pictures_resumes_and_is_exported_and_filmed(train, tmp_path):
    run = small_btr(train)
    updates = run.status()["updates"]
    qfleet.resume(run, steps=740, progress=False)
    policy = qfleet.load_policy(run)
    assert policy.updates > updates
    assert policy.evaluate(20, seed=0).mean > 4.5

    q_values = policy.batch_q_values(PICTURES)
    np.testing.assert_array_equal(policy.batch_q_values(PICTURES), q_values)
    write_onnx(policy, tmp_path / "btr.onnx")
    model = onnxruntime.InferenceSession(tmp_path / "btr.onnx")
    np.testing.assert_allclose(model.run(None, {"observation": PICTURES})[0], q_values, atol=1e-4)
    write_video(policy, policy.config, tmp_path / "btr.gif")
    assert (tmp_path / "btr.gif").stat().st_size


def test_without_its_torso_it_plays_by_chance(train, monkeypatch):
    monkeypatch.setattr(Impala, "forward", lambda self, x: torch.ones(len(x), 8))
    assert qfleet.load_policy(small_btr(train)).evaluate(20, seed=0).mean < 2.5


# IQN


class Gamble(Doors):
    """The door in the picture pays 48 u^3 - 9 for a uniform u: a mean of 3, a median of -3.

    That is so wide that Huber's square hardly bends the quantiles. The other doors pay nothing.
    """

    def __init__(self):
        super().__init__()
        self.pay = lambda hit: hit * self.quantile(self.np_random.random())

    @staticmethod
    def quantile(level):
        return 48 * level**3 - 9


def gamble(train):
    """How far the learned quantiles are from the true ones, and the action in each picture."""
    settings = {"distribution": "iqn", "network": one_convolution, "gamma": 0, "batch_size": 64}
    settings |= {"lr": 0.005, "lr_decay_updates": 100}
    settings |= dict.fromkeys(("scale_rewards", "dueling", "layer_norm"), False)
    policy = qfleet.load_policy(train(Gamble, steps=5000, **QUICK | settings))
    with torch.no_grad():
        outputs = policy.network.outputs(policy.network.input(torch.from_numpy(PICTURES)))
    returns, levels = td.take(outputs, torch.arange(3)).chunk(2, 1)
    error = (returns - Gamble.quantile(levels)).abs().mean()
    return error.item(), [policy.act(picture) for picture in PICTURES]


def test_iqn_recovers_the_quantiles_of_a_known_return_and_acts_on_their_mean(train):
    error, actions = gamble(train)
    assert error < 2.4  # 5% of their range
    assert actions == [0, 1, 2]


def test_a_loss_that_is_not_told_the_levels_learns_the_median(train, monkeypatch):
    loss = td.quantile_loss
    monkeypatch.setattr(td, "quantile_loss", lambda z, y, levels: loss(z, y, 0 * levels + 0.5))
    error, actions = gamble(train)
    assert error > 8
    assert all(action != door for door, action in enumerate(actions))


def network_for(**settings):
    torch.manual_seed(0)
    return QNetwork(Config(env="", **settings), Spec("vector", (3,), "float32", actions=2))


@pytest.mark.parametrize("hidden", [(16,), (16, 16)])
def test_the_levels_count_even_where_the_observation_is_zero(hidden):
    returns, _ = (
        network_for(distribution="iqn", hidden=hidden).outputs(torch.zeros(1, 3)).chunk(2, 2)
    )
    assert returns.std(2).min() > 1e-3


def test_each_state_has_its_own_levels_and_they_share_its_noise():
    network = network_for(distribution="iqn", noise=0.5)
    network.dense[-1].embedding.weight.data.zero_()  # now only noise can tell levels apart
    returns, levels = network.outputs(torch.ones(2, 3)).chunk(2, 2)
    assert len(levels.unique()) == 2 * 8
    assert returns.std(2).max() < 1e-6 < 1e-3 < returns.std(0).min()


def test_duelling_streams_share_no_hidden_unit():
    network = network_for(hidden=(8,), activation="tanh", dueling=True, dueling_streams=True)
    q = network(torch.ones(1, 3))[0]
    value, advantage = (
        torch.autograd.grad(part, network.dense[0].bias, retain_graph=True)[0].abs() > 1e-6
        for part in (q.mean(), q[0] - q[1])
    )
    assert value.tolist() == (~advantage).tolist() == [True] * 8 + [False] * 8


# Munchausen


@pytest.mark.parametrize(("share", "gap"), [(0.75, 0.4), (0, 0.1)], ids=["on", "off"])
def test_munchausen_divides_the_action_gap_by_one_less_its_share(train, share, gap):
    settings = {"munchausen": share, "network": one_convolution, "scale_rewards": False}
    run = train(Doors, env_args={"prize": 0.1}, steps=1200, gamma=0.5, **QUICK | settings)
    q = qfleet.load_policy(run).batch_q_values(PICTURES)
    assert (q.diagonal()[:, None] - q).sum() / 6 == pytest.approx(gap, rel=0.2)


def test_both_obey_a_mask_and_learn_in_a_unit(train):
    settings = {"distribution": "iqn", "munchausen": 0.5, "double": True, "dueling_streams": True}
    settings |= {"gamma": 1, "hidden": (32, 32), "lr": 3e-3}
    policy = qfleet.load_policy(train(Guarded, steps=2000, **QUICK | settings))
    assert policy.network.head.known_unit() == pytest.approx(0.2 * 1.5, rel=0.3)
    assert policy.evaluate(100, seed=0).mean == pytest.approx(7.5, abs=0.4)
    q_values = policy.q_values(np.zeros(3), mask=[0, 1, 1])
    assert q_values[:2] == pytest.approx([-np.inf, 7], abs=0.7)  # it would be 9 unmasked


# Settings and plans


def test_btrs_epsilon_decays_and_is_off_for_the_second_half():
    config = plan_for("pong", preset="btr", capacity=1000).config
    half = config.steps // 2
    found = [exploration.epsilons(config, 0, 1, t)[0] for t in (0, 2_000_000, half - 1, half)]
    assert found == pytest.approx([1, 0.01 + 0.99 / math.e, 0.01, 0], rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"munchausen": 0.9, "distribution": "c51"}, "munchausen .* distribution is not c51"),
        ({"munchausen": 0.9, "head": ScalarHead}, "munchausen .* are built-in ones"),
        ({"munchausen": 0.9, "advantage_learning": 0.5}, "unless munchausen is 0"),
        ({"munchausen_temperature": 1}, "unless munchausen is above 0"),
        ({"distribution": "iqn", "atoms": 8}, "unless distribution is c51, hl_gauss or quantile"),
        ({"iqn_samples": 4}, "unless distribution is iqn"),
        ({"dueling_streams": True, "dueling": False}, "unless dueling is on"),
    ],
)
def test_what_cannot_go_together_is_refused(settings, message):
    with pytest.raises(qfleet.QfleetError, match=message):
        plan_for("CartPole-v1", **settings)


def test_btr_takes_a_torso_of_ones_own():
    plan = plan_for(Doors, preset="btr", network=one_convolution)
    assert (plan.config.munchausen, plan.config.dueling_streams) == (0.9, False)
    assert QNetwork(plan.config, plan.spec).outputs(torch.ones(5, 1, 5, 5)).shape == (5, 3, 16)


def test_the_plan_says_how_many_actors_would_keep_a_gpu_busy():
    def plan(cores=16, gpu=True, **settings):
        asked = Config(env="breakout", **{"preset": "btr"} | settings)
        return make_plan(asked, Hardware(cores, gpu, 10**11))

    h100, laptop = plan(), plan(gpu=False)
    assert (h100.actors, h100.config.shards, plan(cores=64).actors) == (13, 1, 23)
    assert "about 23 actors" in summary.headline(h100)
    assert "about 12 actors" in summary.headline(plan(samples_per_insert=8))
    assert "GPU" not in summary.headline(laptop)
    assert "about 23 actors" in summary.dry_run(laptop)
