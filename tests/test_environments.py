"""Environments that are easy to misread: each is learned, or refused with the remedy."""

import functools
import json
import random

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces, wrappers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qfleet
from own_envs import DOORS, STEPS, Accounting, Forgetful, Quiz, floats, one_hot, picture
from probes import Constant, plan_for
from qfleet import cli
from qfleet.coordination.symptoms import symptoms
from qfleet.planning import summary
from qfleet.results.export import write_onnx
from qfleet_actors.envs.catalog import make_env
from qfleet_actors.seen import Seen

QUICK = {"steps": 1600, "gamma": 0.5}


class Words(spaces.Space):
    pass


def robot():
    """One picture says the door or its neighbour, and the switch says which."""

    def show(quiz):
        switch = int(quiz.np_random.integers(2))
        quiz.door, door = (quiz.door + switch) % DOORS, quiz.door
        shown = np.roll(picture(quiz, 16), 4 * (door - quiz.door), 1).astype(np.uint8)
        eyes = (np.dstack([shown] * 3), np.zeros((12, 14), np.uint8))
        return {"eyes": eyes, "switch": switch, "order": "go", "label": "a"}

    eyes = [spaces.Box(0, 255, shape, np.uint8) for shape in ((16, 16, 3), (12, 14))]
    entries = {"switch": spaces.Discrete(2), "order": Words(), "label": spaces.Text(4)}
    return Quiz(spaces.Dict(eyes=spaces.Tuple(eyes), **entries), show)


def test_pictures_get_convolutions_numbers_join_them_and_text_is_left_out(train, tmp_path):
    assert "entry 'order' is text, and is left out" in summary.headline(plan_for(robot))
    run = train(robot, **QUICK | {"steps": 2400, "gamma": 0, "hidden": 64})
    policy = qfleet.load_policy(run)
    assert policy.evaluate(10, seed=0).mean == STEPS
    assert sum(isinstance(module, torch.nn.Conv2d) for module in policy.network.modules()) == 4
    status = run.status()
    assert status["replay_bytes"] < status["replay_size"] * policy.spec.frame_bytes / 3

    write_onnx(policy, tmp_path / "robot.onnx")
    seen, _ = robot().reset(seed=1)
    inputs = {f"observation/eyes/{i}": eye[None] for i, eye in enumerate(seen["eyes"])}
    inputs["observation"] = np.eye(2, dtype=np.float32)[[seen["switch"]]]
    (q_values,), _ = onnxruntime.InferenceSession(tmp_path / "robot.onnx").run(None, inputs)
    np.testing.assert_allclose(q_values, policy.q_values(seen), atol=1e-4)
    assert qfleet.resume(run, steps=2500, progress=False).status()["steps"] >= 2500


def test_a_stack_gives_any_environment_a_memory(train):
    stacked, plain = (qfleet.load_policy(train(Forgetful, frame_stack=n, **QUICK)) for n in (2, 1))
    assert stacked.evaluate(20, seed=0).mean == STEPS
    assert plain.evaluate(20, seed=0).mean < 4
    assert stacked.act([[0, 0, 1], [1, 0, 0]]) == 2  # oldest first
    with pytest.raises(qfleet.QfleetError, match="the last 2 observations"):
        stacked.act([0, 0, 1])


@pytest.mark.parametrize("box", [lambda r: np.float32([r]), np.array, lambda r: torch.tensor([r])])
def test_a_reward_may_come_in_a_box(box):
    plan = plan_for(lambda: Quiz(pay=lambda hit: box(0.5)))
    env = make_env(plan.config, plan.spec, seed=0)
    env.reset()
    assert env.step(0).score == 0.5


class NoSeed(Quiz):
    def reset(self):
        return super().reset()[0]


class NoInfo(Quiz):
    def reset(self, **options):
        return super().reset(**options)[0]


class FourValues(Quiz):
    def step(self, action):
        return (*super().step(action)[:3], {})


BYTES = spaces.Box(0, 255, (DOORS,), np.uint8)
IN_A_DICT = spaces.Dict(x=spaces.Box(0, 1, (DOORS,), np.int64))


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        (lambda: Quiz(BYTES, lambda q: 0.5 * one_hot(q)), r"value 0.5, which its space Box\(0, 25"),
        (lambda: Quiz(BYTES, lambda q: np.full(DOORS, 300)), "value 300"),
        (lambda: Quiz(IN_A_DICT, lambda q: {"x": 0.5 * one_hot(q)}), "'x' has the value 0.5"),
        (lambda: Quiz(IN_A_DICT, lambda q: {}), "'x' is in the space, but is missing"),
        (lambda: Quiz(spaces.Discrete(3), lambda q: -1), r"value -1, which its space Discrete"),
        (lambda: Quiz(spaces.Text(3), lambda q: "abc"), "nothing but text"),
        (lambda: Quiz(pay=lambda hit: [hit, hit]), "not one finite number"),
        (lambda: wrappers.NormalizeReward(Quiz()), "NormalizeReward .* Remove it"),
        (lambda: wrappers.TimeLimit(wrappers.NormalizeObservation(Quiz()), 9), "Remove it"),
        *((old, "Gym's old API. Subclass gymnasium.Env") for old in (NoSeed, NoInfo, FourValues)),
        ("Elsewhere-Maze-v0", "as package:Id"),
    ],
)
def test_what_would_be_misread_is_refused_in_one_line(train, tmp_path, target, reason):
    with pytest.raises(qfleet.QfleetError, match=reason) as refusal:
        train(target)
    assert "\n" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({"env_args": {"max_episode_steps": "200"}}, "env_args.max_episode_steps"),
        ({"n_timesteps": 1}, "'steps'"),
        ({"learning_starts": 1}, "'warmup'"),
        ({"n_envs": 1}, "'envs_per_actor'"),
        ({"learning_rate": 1}, "'lr'"),
        ({"buffer_size": 1}, "'capacity'"),
    ],
)
def test_a_mistake_names_the_key_to_use(settings, hint):
    with pytest.raises(qfleet.QfleetError, match=hint):
        plan_for("CartPole-v1", **settings)


@pytest.mark.parametrize("env_args", [{"pay": 7}, {"env_config": {"pay": 7}}])
def test_a_constructor_may_take_one_dict(env_args):
    plan = plan_for(lambda env_config: Quiz(pay=lambda hit: env_config["pay"]), env_args=env_args)
    env = make_env(plan.config, plan.spec, seed=0)
    env.reset()
    assert env.step(0).score == 7


def test_a_threshold_counts_only_for_the_rewards_that_it_was_set_for():
    def threshold(wrap=lambda env: env, **arguments):
        return plan_for(lambda: wrap(gymnasium.make("CartPole-v1", **arguments))).config.until_score

    assert threshold() == threshold(wrappers.FlattenObservation) == 475
    assert threshold(lambda env: wrappers.TransformReward(env, lambda r: 100 * r)) is None
    assert threshold(sutton_barto_reward=True) is None
    assert threshold(max_episode_steps=5000) is None


@pytest.mark.parametrize(
    ("target", "env_args"), [("Pong-ram-v4", {}), ("ALE/Pong-v5", {"obs_type": "ram"})]
)
def test_atari_trains_on_its_memory(train, target, env_args):
    run = train(target, env_args=env_args, steps=200, envs_per_actor=1)
    assert run.status()["updates"]
    assert run.status()["seen"]["observations_vary"]
    assert qfleet.load_policy(run).q_values(np.zeros(128, np.uint8)).shape == (6,)


def test_one_seed_repeats_an_environment_that_uses_the_global_generators(train):
    def noisy():
        return Quiz(floats(2), lambda quiz: [np.random.random(), random.random()])

    def q_values():
        np.random.random(), random.random()
        before = np.random.get_state()[1:3], random.getstate()
        policy = qfleet.load_policy(train(noisy, steps=400))
        np.testing.assert_equal((np.random.get_state()[1:3], random.getstate()), before)
        return policy.q_values([0.5, 0.5]).tolist()

    assert q_values() == q_values()


def test_numbers_in_info_reach_the_metrics_tensorboard_status_and_eval(train, capsys):
    run = train(Accounting, eval_share=1, **QUICK)
    expected = {"cost": 2, "cost/sum": 10, "hits": 5, "hits/sum": 15, "success": 1}
    expected["success/sum"] = 1
    last = {record["kind"]: record for record in run.metrics()}
    assert last["eval"]["info"] == run.status()["eval_info"] == expected
    assert last["train"]["info"]["hits"] == pytest.approx(last["train"]["train_score"])
    events = EventAccumulator(str(run.path)).Reload()
    assert events.Scalars("info_eval/cost/sum")[-1].value == 10
    assert events.Scalars("info_train/cost")[-1].value == 2
    assert cli.main(["eval", str(run.path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["info"] == expected
    assert cli.main(["status", str(run.path)]) == 0
    assert "success 1" in capsys.readouterr().out
    assert not run.status()["symptoms"]


@pytest.mark.parametrize(
    ("target", "symptom"),
    [
        (functools.partial(Quiz, pay=lambda hit: 0), "no reward in 400 steps"),
        (functools.partial(Quiz, show=lambda quiz: np.ones(DOORS)), "observations are constant"),
        (Constant, "Every reward has been 1 and no episode has terminated"),
    ],
)
def test_status_says_what_it_sees_of_a_run_that_cannot_learn(train, capsys, target, symptom):
    cli.main(["status", str(train(target, steps=400).path)])
    assert symptom in capsys.readouterr().out


@pytest.mark.parametrize(
    ("truncated", "q", "beyond"),
    [
        (False, 9.5, False),
        (False, 18, True),
        (False, -5, True),
        (True, 99, False),
        (True, 140, True),
    ],
)
def test_q_values_beyond_any_return_are_named(truncated, q, beyond):
    seen = Seen(0, 1, 10, terminated=True, truncated=truncated, observations_vary=True)
    found = symptoms(qfleet.Config(env="", gamma=0.99), seen, 10_000, 1000, q)
    assert ["beyond any return" in text for text in found] == [True] * beyond
