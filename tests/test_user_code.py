"""Users' own environments, networks, losses and callbacks."""

import functools
import textwrap

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import qfleet
from probes import Constant, Cue, PixelCatch, plan_for

QUICK = {"steps": 1200, "warmup": 200, "samples_per_insert": 4, "batch_size": 32}


def image_cues(shape, dtype, high, channels_last=False):
    cues = np.zeros((3, *shape), dtype)
    for i, cue in enumerate(cues):
        rows = np.moveaxis(cue, -3 if channels_last else -2, 0)
        rows[i * len(rows) // 3 : (i + 1) * len(rows) // 3] = high
    return spaces.Box(0, high, shape, dtype), list(cues)


SPACES = {
    "discrete": (spaces.Discrete(3, start=5), [5, 6, 7], "vector"),
    "multi_discrete": (spaces.MultiDiscrete([2, 3]), np.array([[0, 0], [1, 1], [0, 2]]), "vector"),
    "dict": (
        spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.Box(-9, 9, (2,))])),
        [{"a": i % 2, "b": (np.float32([i, 0]),)} for i in range(3)],
        "vector",
    ),
    "scalar": (spaces.Box(0, 2, ()), np.float32([0, 1, 2]), "vector"),
    "tiny_float64": (spaces.Box(-1, 1, (3,), np.float64), np.eye(3) * 1e-3, "vector"),
    "large_int64": (spaces.Box(0, 10**6, (3,), np.int64), np.eye(3, dtype=int) * 10**6, "vector"),
    "table": (*image_cues((3, 4), np.float32, 1), "vector"),
    "grey": (*image_cues((12, 9), np.uint8, 255), "image"),
    "channels_last": (*image_cues((50, 130, 3), np.uint8, 255, True), "image"),
    "channels_first_float": (*image_cues((2, 9, 9), np.float64, 1), "image"),
    "boolean_planes": (*image_cues((10, 10, 6), np.bool_, 1, True), "image"),
    "stacked_colour": (*image_cues((2, 9, 9, 3), np.uint8, 255, True), "image"),
}


@pytest.mark.parametrize("name", SPACES)
def test_any_observation_space_trains(train, name):
    space, cues, kind = SPACES[name]
    factory = functools.partial(Cue, space, cues, first_action=-1)
    torso = {"network": "small"} if kind == "image" and name != "channels_last" else {}
    policy = qfleet.load_policy(train(factory, **QUICK, **torso), env=factory)
    assert policy.spec.kind == kind
    assert [policy.act(cue) for cue in cues] == [-1, 0, 1]
    assert policy.evaluate(10).mean == 1


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("Pendulum-v1", "continuous"),
        (lambda: Cue(spaces.Sequence(spaces.Discrete(2)), [()] * 3), "fixed size"),
        (lambda: Cue(spaces.Box(0, 255, (2000, 2000, 3), np.uint8), [0] * 3), "the limit is"),
        (lambda: 3, "must give a gymnasium.Env"),
    ],
)
def test_what_cannot_be_learned_is_refused_before_anything_starts(train, tmp_path, target, reason):
    with pytest.raises(qfleet.QfleetError, match=reason):
        train(target)
    assert not list(tmp_path.iterdir())


def test_ataris_habits_stay_with_atari(train):
    class Generous(Constant):
        def step(self, action):
            return np.ones(1, np.float32), 7.0, True, False, {}

    run = train(Generous, preset="nature", **QUICK, lr=2e-3, optimizer="adam")
    np.testing.assert_allclose(qfleet.load_policy(run).q_values([1.0]), 7, atol=0.5)


class Torso(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.conv = nn.Sequential(nn.Conv2d(shape[0], 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.1))
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        return self.conv(x).relu().view(len(x), -1)


@pytest.mark.parametrize(
    "head", [{}, {"distribution": "c51", "target": "polyak"}, {"distribution": "quantile"}]
)
def test_a_user_torso_takes_every_head(train, head):
    space, cues, _ = SPACES["boolean_planes"]
    run = train(lambda: Cue(space, cues), network=Torso, dueling=True, **QUICK, **head)
    policy = qfleet.load_policy(run)  # the class has an import path
    assert [policy.act(cue) for cue in cues] == [0, 1, 2]
    assert any(isinstance(module, Torso) for module in policy.network.modules())


def test_a_network_that_does_not_fit_is_refused_with_the_shape(train):
    with pytest.raises(qfleet.QfleetError, match=r"shape \[batch, 4\]"):
        train("CartPole-v1", network=nn.Linear(5, 8))


def test_code_with_no_import_path_is_asked_for_again(train):
    env, network = (lambda: Constant()), nn.Linear(1, 8)
    run = train(env, network=network, **QUICK)
    with pytest.raises(qfleet.QfleetError, match="pass it again as network="):
        qfleet.load_policy(run)
    with pytest.raises(qfleet.QfleetError, match="pass it again as env="):
        qfleet.load_policy(run, network=network).evaluate(1)
    qfleet.resume(run, env=env, network=network, steps=1600, progress=False)
    assert qfleet.load_policy(run, env=env, network=network).evaluate(2).scores == [5, 5]


def test_a_file_brings_its_environment_network_and_loss(train, tmp_path, monkeypatch):
    (tmp_path / "neighbour_module.py").write_text("AIM = 3.0")
    source = """
        import gymnasium, torch
        from neighbour_module import AIM
        from qfleet import td

        def make(limit):
            return gymnasium.make("CartPole-v1", max_episode_steps=limit)

        def torso():
            return torch.nn.Linear(4, 16)

        def loss(batch, online, target):
            error = td.take(online(batch.s_tm1), batch.a_tm1) - AIM
            return error**2, error.abs()
    """
    (tmp_path / "random.py").write_text(textwrap.dedent(source))  # named like a library
    (tmp_path / "my.yaml").write_text(
        "env: random.py:make\nenv_args: {limit: 3}\nnetwork: random.py:torso\nloss: random.py:loss"
    )
    run = train(tmp_path / "my.yaml", **QUICK, lr=0.02)
    monkeypatch.chdir(run.path)
    policy = qfleet.load_policy(run)
    np.testing.assert_allclose(policy.q_values(np.zeros(4)), 3, atol=0.3)
    assert policy.evaluate(2).scores == [3, 3]


def test_the_callback_gets_every_record(train):
    records = []
    run = train("probes:Constant", callback=records.append, **QUICK, eval_share=1)
    assert records == run.metrics()
    assert {record["kind"] for record in records} == {"train", "eval"}
    assert [s for r in records if r["kind"] == "train" for s in r["scores"]] == [5] * 240
    assert records[-1]["mean_max_q"] > 1


def test_training_leaves_the_users_torch_as_it_was(train):
    torch.manual_seed(5)
    state = torch.get_rng_state()
    with torch.no_grad():
        train(qfleet.Config(env=Constant, **QUICK))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_recipe_follows_the_kind_of_environment():
    presets = [plan_for(target).config.preset for target in ("pong", PixelCatch, "Acrobot-v1")]
    assert presets == ["long", "vector", "vector"]
    assert plan_for(PixelCatch, env_args={"cell": 4}).config.preset == "image"
    assert plan_for("Acrobot-v1").config.until_score == -100
    assert plan_for("Acrobot-v1", steps=99).config.until_score is None
    assert plan_for("space_invaders", preset="dqn2013").config.frame_skip == 3
