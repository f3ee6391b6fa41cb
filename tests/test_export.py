"""An exported model gives the policy's Q-values, and plays with none of qfleet."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch import nn

import qfleet
from probes import Cue
from qfleet.results.export import write_onnx
from qfleet_actors.envs.catalog import make_env
from qfleet_core.errors import QfleetError

EXAMPLE = Path(__file__).parents[1] / "examples" / "play_onnx.py"


class Own(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(shape[0], 4, 3), nn.BatchNorm2d(4), nn.Dropout())

    def forward(self, x):
        return self.layers(x).view(len(x), -1)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class FixedBatch(nn.Module):
    def forward(self, x):
        return torch.stack([row.relu() for row in x])


def policy_of(env, folder, **settings):
    quiet = {"in_process": True, "progress": False, "eval_share": 0}
    run = qfleet.train(env, steps=100, seed=0, out=folder / "run", **quiet, **settings)
    return qfleet.load_policy(run, env=env)


def exported(policy, folder):
    write_onnx(policy, folder / "model.onnx")
    model = onnxruntime.InferenceSession((folder / "model.onnx").read_bytes())  # it stands alone
    return model, json.loads(model.get_modelmeta().custom_metadata_map["qfleet"])


def assert_same(model, policy, observations, batch):
    expected = np.array([policy.q_values(observation) for observation in observations])
    assert np.ptp(expected, axis=0).max() > 1e-3  # or a constant would pass
    for size in (1, len(batch)):
        q, actions = model.run(["q_values", "action"], {"observation": batch[:size]})
        np.testing.assert_allclose(q, expected[:size], rtol=1e-4, atol=2e-5)
        assert actions.tolist() == [policy.act(o) for o in observations[:size]]


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (spaces.Box(-9, 50, (2, 3), np.float64), {"distribution": "c51", "dueling": True}),
        (spaces.Box(0, 255, (90, 100, 3), np.uint8), {"distribution": "quantile", "noise": 0.5}),
        (spaces.Box(0, 255, (2, 9, 9), np.uint8), {"network": Own}),
        (spaces.Dict(a=spaces.Discrete(4), b=spaces.Box(0, 1, (2,))), {"dueling": False}),
    ],
    ids=["c51 table", "noisy quantile channels-last", "own torso", "dict"],
)
def test_q_values_and_actions_match(tmp_path, capfd, space, settings):
    space.seed(0)
    cues = [space.sample() for _ in range(5)]
    policy = policy_of(lambda: Cue(space, cues, first_action=-7), tmp_path, **settings)
    model, about = exported(policy, tmp_path)
    assert capfd.readouterr() == ("", "")
    inputs = [spaces.flatten(space, c) for c in cues] if about["observation"]["flatten"] else cues
    assert_same(model, policy, cues, np.array(inputs, about["observation"]["dtype"]))
    assert about["first_action"] == -7


def test_atari_through_gymnasiums_own_preprocessing(tmp_path):
    policy = policy_of("ALE/Pong-v5", tmp_path, frame_skip=3, env_args={"difficulty": 1})
    model, about = exported(policy, tmp_path)
    assert about["env"] == "ALE/Pong-v5"
    assert (about["atari"]["protocol"], about["atari"]["frame_skip"]) == ("sticky", 3)
    assert about["observation"] == {"shape": [4, 84, 84], "dtype": "uint8", "flatten": False}
    assert b"layers.py" not in (tmp_path / "model.onnx").read_bytes()

    theirs, ours = (
        runpy.run_path(EXAMPLE)["make_env"](about),
        make_env(policy.config, policy.spec, seed=5),
    )
    theirs.reset(seed=5)
    ours.reset()
    actions = np.random.default_rng(0).integers(6, size=60).tolist()
    stacks = np.array([theirs.step(action)[0] for action in actions])
    np.testing.assert_array_equal(stacks[:, -1], [ours.step(action).frame for action in actions])
    assert_same(model, policy, stacks[::10], stacks[::10])


def test_the_example_plays_with_no_qfleet_ray_or_torch(tmp_path):
    policy = policy_of("CartPole-v1", tmp_path)
    write_onnx(policy, tmp_path / "model.onnx")
    code = (
        "import runpy, sys; sys.modules.update(qfleet=None, qfleet_core=None, ray=None, torch=None)"
        f"; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__')"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.onnx"])
    expected = []
    for seed in range(3):
        env = make_env(policy.config, policy.spec, seed)
        outcomes = [env.step(policy.act(env.reset()))]
        while not outcomes[-1].over:
            outcomes.append(env.step(policy.act(outcomes[-1].frame)))
        expected.append(f"episode {seed + 1}: {len(outcomes)}")
    assert output.decode().splitlines() == expected


def test_an_environment_with_no_import_path_is_not_needed(tmp_path):
    cues = np.eye(3, dtype=np.float32)
    policy = policy_of(lambda: Cue(spaces.Box(0, 1, (3,)), cues), tmp_path)
    model, _ = exported(qfleet.load_policy(tmp_path / "run"), tmp_path)
    assert_same(model, policy, cues, cues)


@pytest.mark.parametrize("network", [Branching, FixedBatch])
def test_a_network_that_cannot_be_exported_spoils_nothing(tmp_path, capfd, network):
    policy, old = policy_of("CartPole-v1", tmp_path, network=network), tmp_path / "old.onnx"
    old.write_bytes(b"old")
    with pytest.raises(QfleetError, match="cannot export") as refusal:
        write_onnx(policy, old)
    assert "\n" not in str(refusal.value)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(QfleetError, match=r"must end in \.onnx"):
        write_onnx(policy, tmp_path / "run" / "config.yaml")
    assert old.read_bytes() == b"old"
