"""Users' own heads and target rules, and what parts say of themselves."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import qfleet
from probes import Constant, plan_for
from qfleet.results.export import write_onnx
from qfleet_core.agent.heads import ScalarHead
from qfleet_learner.update import DQN

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_parts.py"
OWN = {"head": f"{EXAMPLE}:HistogramHead", "target_rule": f"{EXAMPLE}:ClippedDoubleQ"}


def test_the_example_trains_on_ray(tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    script = EXAMPLE.read_text().replace("steps=40_000", "steps=3_000, dashboard=False")
    (tmp_path / "parts.py").write_text(script)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, tmp_path / "parts.py"], cwd=tmp_path, env=env, check=True)
    (run,) = map(qfleet.Run, (tmp_path / "runs").iterdir())
    assert not run.settings()["in_process"]
    assert run.status()["updates"] > 200
    assert type(qfleet.load_policy(run).network.head).__name__ == "HistogramHead"


def test_own_parts_learn_a_known_value_resume_and_export(train, tmp_path):
    settings = {"gamma": 0.5, "v_min": -1, "v_max": 5, "hidden": 16, "lr": 0.01, "warmup": 100}
    run = train(Constant, steps=1500, **OWN | settings)
    qfleet.resume(run, steps=2000, progress=False)
    policy = qfleet.load_policy(run)
    q_values = policy.q_values(np.ones(1))
    np.testing.assert_allclose(q_values, 2, atol=0.1)  # 1 + 1/2 + 1/4 + ...
    write_onnx(policy, tmp_path / "own.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "own.onnx")
    exported = session.run(["q_values"], {"observation": np.ones((1, 1), np.float32)})[0]
    np.testing.assert_allclose(exported[0], q_values, atol=1e-4)


class Myopic(qfleet.TargetRule):
    def bootstrap(self, x_t, online, target):
        return 0 * super().bootstrap(x_t, online, target)


def test_an_own_rule_decides_the_target(train):
    run = train(Constant, steps=1500, target_rule=Myopic, n_step=1, hidden=16, lr=0.01)
    np.testing.assert_allclose(qfleet.load_policy(run).q_values(np.ones(1)), 1, atol=0.1)


class QuietHead(ScalarHead):
    pass


class PlainTorso(torch.nn.Identity):
    capturable = True


@pytest.mark.parametrize(
    ("settings", "capturable"),
    [
        ({"advantage_learning": 0.5, "double": True}, True),
        (OWN, True),
        ({"network": PlainTorso}, True),
        ({"network": PlainTorso()}, True),
        ({"network": torch.nn.Identity}, False),
        ({"head": QuietHead}, False),
        ({"target_rule": Myopic}, False),
        ({"loss": "fixtures.user_code:smooth_loss"}, False),
    ],
)
def test_an_update_is_captured_only_if_every_part_says_that_it_may_be(settings, capturable):
    plan = plan_for("CartPole-v1", **settings)
    assert DQN(plan.config, plan.spec, torch.device("cpu")).capturable == capturable


@pytest.mark.parametrize("part", ["head", "target_rule"])
def test_a_presets_advantage_learning_gives_way_to_an_own_part(part):
    plan = plan_for("pong", preset="fast", **{part: OWN[part]})
    assert plan.config.advantage_learning == 0
    assert "advantage_learning" not in plan.stored


@pytest.mark.parametrize(
    ("settings", "head"),
    [
        ({}, ("hl_gauss", 100)),
        ({"distribution": "hl_gauss"}, ("hl_gauss", 100)),
        ({"distribution": "c51"}, ("c51", 10)),
        ({"loss": "mse"}, ("off", 10)),
        ({"clip_rewards": False}, ("off", 10)),
        ({"scale_rewards": True}, ("off", 10)),
        ({"munchausen": 0.9}, ("off", 10)),
        ({"target_rule": OWN["target_rule"]}, ("off", 10)),
    ],
)
def test_the_atari_recipes_histogram_gives_way_to_what_it_would_not_suit(settings, head):
    config = plan_for("pong", preset="fast", **settings).config
    assert (config.distribution, config.v_max) == head


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head": torch.nn.Linear}, "head must be a subclass of qfleet.Head"),
        ({"target_rule": print}, "target_rule must be a subclass of qfleet.TargetRule"),
        ({"head": "c51"}, "head is one of module:name or file.py:name, not 'c51'"),
        ({"head": QuietHead, "distribution": "c51"}, "distribution has no effect unless head is"),
        ({"target_rule": Myopic, "double": True}, "double has no effect unless target_rule is"),
    ],
)
def test_a_wrong_part_is_refused_before_training(settings, message):
    with pytest.raises(qfleet.QfleetError, match=message):
        plan_for("CartPole-v1", **settings)
