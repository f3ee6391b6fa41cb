"""Whole runs in one process, on problems whose answer is known."""

import math

import gymnasium
import numpy as np
import pytest

import qfleet
from probes import Constant, Faulty, Numbered, PixelCatch
from qfleet.checkpoints import Checkpoints

PLAIN = {"preset": "cartpole", "envs_per_actor": 8, "samples_per_insert": 16, "gamma": 0.9}


@pytest.mark.parametrize("settings", [{}, {"n_step": 3}, {"distribution": "c51", "v_max": 20}])
def test_a_time_limit_is_no_terminal(train, settings):
    def q(terminal):
        quick = {"steps": 4000, "target_every": 10, "hidden": (32,), "lr": 0.01}
        run = train(Constant, env_args={"terminal": terminal}, **PLAIN | quick | settings)
        return qfleet.load_policy(run).q_values([1.0])

    np.testing.assert_allclose(q(terminal=False), 10, atol=0.2)
    assert q(terminal=True).max() < 5  # 1 / (1 - 0.9 * 4 / 5) = 3.6


class Cliff(gymnasium.Wrapper):
    """CliffWalking from random starts, so that every state is seen, with rewards over 10."""

    def __init__(self):
        super().__init__(gymnasium.make("CliffWalking-v1", max_episode_steps=10))

    def reset(self, **arguments):
        self.env.reset(**arguments)
        self.unwrapped.s = int(self.np_random.integers(37))
        return self.unwrapped.s, {}

    def step(self, action):
        state, reward, *rest = self.env.step(action)
        return state, reward / 10, *rest


def value_iteration(gamma):
    q, model = np.zeros((48, 4)), Cliff().unwrapped.P
    for _ in range(300):
        for state, action in np.ndindex(q.shape):
            ((_, after, reward, terminal),) = model[state][action]
            q[state, action] = reward / 10 + gamma * q[after].max() * (not terminal)
    return q[:37]


def test_q_values_match_value_iteration(train):
    def error(**settings):
        table = {"hidden": (), "optimizer": "sgd", "lr": 1.5, "target_every": 25}
        run = train(Cliff, steps=16_000, epsilon_final=1, **PLAIN | table | settings)
        policy = qfleet.load_policy(run)
        return np.abs([policy.q_values(state) for state in range(37)] - value_iteration(0.9)).max()

    assert error() < 0.001
    assert error(n_step=3) > 1  # uncorrected returns of a random policy fall off the cliff


SHORT = {"warmup": 300, "capacity": 4000, "batch_size": 32, "samples_per_insert": 8, "lr": 1e-3}
SHORTENED = {
    "fast": {"epsilon_steps": 1500, "n_step": 1, "distribution": "hl_gauss"},
    "dqn2013": {"epsilon_steps": 1500},
    "nature": {"epsilon_steps": 1500, "target_every": 50, "hidden": 64},
    "apex": {"target_every": 50, "hidden": 64},
    "rainbow": {"target_every": 50, "beta_steps": 4000, "hidden": 64},
}


@pytest.mark.parametrize("preset", SHORTENED)
def test_each_atari_preset_learns_a_pixel_game(train, preset):
    run = train(PixelCatch, preset=preset, steps=4000, **SHORT | SHORTENED[preset])
    assert qfleet.load_policy(run).evaluate(100, epsilon=0, seed=0).mean > 0.7  # chance gets -0.5


@pytest.mark.parametrize("preset", SHORTENED)
def test_each_atari_preset_runs_on_atari(train, preset):
    few = {"warmup": 128, "capacity": 1000, "envs_per_actor": 2, "segment_steps": 32}
    status = train("breakout", preset=preset, steps=256, **few).status()
    assert status["updates"] >= 2
    assert 0 < status["loss"] < math.inf
    assert math.isfinite(status["mean_max_q"])


@pytest.mark.parametrize(
    "settings",
    [
        {"replay": "off"},
        {"precision": "bf16", "hidden": (64, 64)},
        {"noise": 0.5, "distribution": "c51"},
        {"network": "mlp", "optimizer": "rmsprop"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_atari_recipe_goes_with_other_settings(train, settings):
    status = train("pong", steps=160, eval_share=0, **settings).status()
    assert status["updates"] >= 2
    assert 0 < status["loss"] < math.inf


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("CartPole-v1", {"steps": 2000, "actors": 3, "shards": 2, "noise": 0.5, "eval_share": 1}),
        ("pong", {"steps": 400, "envs_per_actor": 2, "protocol": "sticky"}),
    ],
)
def test_one_seed_gives_the_same_weights_bit_for_bit(train, target, settings):
    runs = [train(target, seed=seed, **settings) for seed in (1, 1, 2)]
    first, again, other = (Checkpoints(run).latest(print) for run in runs)
    assert first.updates > 10
    assert all(np.array_equal(first.arrays[name], again.arrays[name]) for name in first.arrays)
    assert not np.array_equal(
        first.arrays["online.head.weight"], other.arrays["online.head.weight"]
    )


@pytest.mark.parametrize("actors", [1, 2, 8, 32])
def test_no_step_is_lost_and_the_ratio_is_exact(train, actors):
    settings = {"envs_per_actor": 2, "warmup": 200, "samples_per_insert": 4, "batch_size": 64}
    status = train(Numbered, actors=actors, shards=3, steps=2560, **settings).status()
    assert status["steps"] == status["inserts"] == status["replay_size"] == 2560
    assert status["samples"] == (2560 - 200) * 4 // 64 * 64


def test_without_a_replay_each_step_is_one_update(train):
    status = train("gridworld", preset="gridworld", replay="off", target="off", steps=200).status()
    assert (status["updates"], status["samples"], status["replay_size"]) == (200, 200, 1)


def test_a_run_ends_on_weights_that_met_the_score_twice(train):
    run = train(PixelCatch, until_score=0.9, steps=50_000, eval_share=1)
    *_, first, second = [record for record in run.metrics() if record["kind"] == "eval"]
    assert run.status()["solved"]
    assert min(first["eval_score"], second["eval_score"]) >= 0.9
    assert first["updates"] == second["updates"] == qfleet.load_policy(run).updates
    assert len(first["scores"]) == len(second["scores"]) == 10


@pytest.mark.parametrize(
    ("fault", "source"),
    [("reward", "a reward of inf"), ("observation", "an observation"), ("huge", "NaN or infinite")],
)
def test_a_nan_stops_the_run_and_leaves_a_good_checkpoint(train, tmp_path, fault, source):
    settings = PLAIN | {"steps": 5000, "checkpoint_every": 1e-6, "out": tmp_path / "nan"}
    with pytest.raises(qfleet.QfleetError, match=source):
        train(Faulty, env_args={"fault": fault, "after": 200}, **settings)
    run = qfleet.Run(tmp_path / "nan")
    assert run.status()["state"] == "failed"
    assert source in run.status()["reason"]
    policy = qfleet.load_policy(run)
    assert policy.updates > 0
    assert np.isfinite(policy.q_values([1.0])).all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"preset": "cartpole", "target": "off", "advantage_learning": 0.5, "envs_per_actor": 4},
        {"preset": "gridworld", "target": "polyak", "double": True, "envs_per_actor": 4},
        {"preset": "rainbow", "target_every": 5},
        {"preset": "nature", "distribution": "quantile", "precision": "bf16", "hidden": 16},
        {"preset": "dqn2013", "max_grad_norm": 0.1},
    ],
    ids=lambda settings: settings.get("preset"),
)
def test_captured_kernels_equal_eager_ones(train, monkeypatch, settings):
    def state():
        run = train("Acrobot-v1", steps=600, warmup=100, samples_per_insert=8, **settings)
        return Checkpoints(run).latest(print)

    captured = state()
    monkeypatch.setattr("qfleet_core.agent.torsos.Torso.capturable", False)
    assert captured.updates > 30
    np.testing.assert_equal(captured.arrays, state().arrays)
