"""Action masks, and actions of several factors."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import qfleet
from own_envs import STEPS, Guarded, Quiz, Switches
from probes import plan_for
from qfleet.results.export import write_onnx
from qfleet.results.video import write_video
from qfleet_actors import exploration
from qfleet_actors.envs.actions import legal_actions
from qfleet_core.agent import td

QUICK = {"steps": 2400, "gamma": 1, "n_step": 1, "target_every": 10, "samples_per_insert": 16}


class Maximum(qfleet.TargetRule):
    """A user's rule that knows nothing of masks."""

    def bootstrap(self, x_t, online, target):
        return target.outputs(x_t).amax(1)


@pytest.mark.parametrize(
    ("place", "settings"),
    [
        ("info", {"double": True, "advantage_learning": 0.5, "frame_stack": 2}),
        ("method", {"distribution": "quantile", "atoms": 8, "lr": 5e-3}),
        ("observation", {"target_rule": Maximum}),
    ],
)
def test_a_mask_is_obeyed_in_play_and_in_the_targets_maximum(train, place, settings):
    run = train(Guarded, env_args={"place": place}, eval_share=1, **QUICK | settings)
    policy = qfleet.load_policy(run)
    assert policy.spec.mask == place
    assert policy.evaluate(100, epsilon=0, seed=0).mean == pytest.approx(7.5, abs=0.4)
    observation, _ = Guarded(place).reset(seed=0)
    observation = [observation] * 2 if "frame_stack" in settings else observation
    q_values = policy.q_values(observation, mask=[0, 1, 1])
    assert q_values[0] == -np.inf
    assert q_values[1] == pytest.approx(1 + 1.5 * (STEPS - 1), abs=0.7)  # it would be 9 unmasked


def test_a_mask_can_be_ignored(train):
    with pytest.raises(Exception, match="that door is locked"):
        train(Guarded, action_mask=False, **QUICK)


def test_an_illegal_action_never_wins_a_maximum():
    legal = torch.tensor([[False, True, True], [True, False, False]])
    values = td.only_legal(torch.tensor([[900.0, -2, -1], [-5, 900, 900]]), legal)
    assert values.amax(1).tolist() == [-1, -5]


def test_exploration_is_uniform_over_the_legal_actions():
    q = np.tile([-np.inf, 1, -np.inf, 0], (2000, 1))
    counts = np.bincount(exploration.choose(q, [1.0] * 2000, np.random.default_rng(0)))
    np.testing.assert_allclose(counts, [0, 1000, 0, 1000], rtol=0.1)


def test_taxi_needs_its_mask_to_act_to_export_and_is_filmed(train, tmp_path):
    policy = qfleet.load_policy(train("Taxi-v4", steps=200, eval_max_steps=3))
    with pytest.raises(qfleet.QfleetError, match=r'mask=info\["action_mask"\]'):
        policy.act(7)
    masks = np.eye(6, dtype=np.uint8)
    assert [policy.act(7, mask=mask) for mask in masks] == list(range(6))
    write_onnx(policy, tmp_path / "taxi.onnx")
    inputs = {"observation": np.eye(500, dtype=np.float32)[[7] * 6], "mask": masks}
    q_values, actions = onnxruntime.InferenceSession(tmp_path / "taxi.onnx").run(None, inputs)
    assert actions.tolist() == list(range(6))
    np.testing.assert_allclose(q_values[2], policy.q_values(7, masks[2]), rtol=1e-4)
    write_video(policy, policy.config, tmp_path / "taxi.mp4")
    assert (tmp_path / "taxi.mp4").stat().st_size


@pytest.mark.parametrize(
    ("mask", "reason"),
    [([0, 0, 0], "allows no action"), ([1, 1], "2 entries for 3"), ([0, -np.inf, 0], "holds 1")],
)
def test_a_mask_that_cannot_be_obeyed_is_refused(train, mask, reason):
    class Odd(Quiz):
        def action_masks(self):
            return mask

    with pytest.raises(qfleet.QfleetError, match=f"{reason}.*action_mask=false"):
        train(Odd)


def test_a_mask_that_reset_forgets_is_refused(train):
    class Late(Quiz):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": [1, 1, 0]}

    with pytest.raises(qfleet.QfleetError, match="but reset does not"):
        train(Late)


@pytest.mark.parametrize(
    ("space", "answers"),
    [
        (spaces.MultiDiscrete([2, 3], start=[-1, 5]), [[-1, 7], [0, 5], [0, 6]]),
        (spaces.MultiBinary([2, 1]), [[[0], [1]], [[1], [1]], [[1], [0]]]),
    ],
)
def test_factors_are_learned_as_combinations(train, space, answers):
    factory = functools.partial(Switches, space, answers)
    policy = qfleet.load_policy(train(factory, steps=1600, gamma=0.5))
    assert [policy.act(cue).tolist() for cue in np.eye(3)] == answers


def test_each_factor_may_have_its_own_mask():
    spec = plan_for(lambda: Switches(spaces.MultiDiscrete([2, 3]), [0] * 3)).spec
    for mask in ((np.int8([0, 1]), np.int8([1, 0, 1])), [0, 1, 1, 0, 1], [0, 0, 0, 1, 0, 1]):
        assert spec.action_table()[legal_actions(mask, spec)].tolist() == [[1, 0], [1, 2]]


@pytest.mark.parametrize(
    ("space", "count"),
    [(spaces.MultiDiscrete([10] * 4), "10,000"), (spaces.MultiBinary(20_000), "about 1e6021")],
)
def test_too_many_combinations_are_refused_with_their_count(space, count):
    with pytest.raises(qfleet.QfleetError, match=f"{count} combinations, and the limit is 4,096"):
        plan_for(lambda: Switches(space, []))
