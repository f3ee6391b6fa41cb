import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing

from probes import answer, plan_for
from qfleet import QfleetError
from qfleet_actors.envs.atari import Atari
from qfleet_actors.envs.batch import EnvBatch
from qfleet_actors.envs.catalog import find_game, make_env
from qfleet_actors.evaluator import play
from qfleet_actors.scores import Scores
from qfleet_core.settings.config import Config


@pytest.mark.parametrize(
    ("game", "protocol", "skip"),
    [
        ("Pong", "classic", 4),
        ("Breakout", "sticky", 4),
        ("SpaceInvaders", "classic", 3),
        ("Enduro", "sticky", 4),
        ("Carnival", "classic", 4),  # these two have taller screens
        ("AirRaid", "classic", 1),
    ],
)
def test_frames_equal_gymnasiums_preprocessing(game, protocol, skip):
    sticky = 0.25 * (protocol == "sticky")
    raw = gymnasium.make(f"ALE/{game}-v5", frameskip=1, repeat_action_probability=sticky)
    theirs = AtariPreprocessing(raw, frame_skip=skip)
    ours = Atari(find_game(game).rom, Config(env=game, protocol=protocol, frame_skip=skip), seed=7)
    assert ours.spec.actions == theirs.action_space.n
    np.testing.assert_array_equal(ours.reset(), theirs.reset(seed=7)[0])
    for action in np.random.default_rng(0).integers(ours.spec.actions, size=500).tolist():
        frame, reward, terminated, truncated, _ = theirs.step(action)
        outcome = ours.step(action)
        assert (outcome.score, outcome.terminal, outcome.over) == (
            reward,
            terminated,
            terminated or truncated,
        )
        if outcome.over:  # Gymnasium's last frame is stale, and nothing learns from it
            np.testing.assert_array_equal(ours.reset(), theirs.reset()[0])
        else:
            np.testing.assert_array_equal(outcome.frame, frame)


@pytest.mark.parametrize(
    ("name", "rom", "protocol"),
    [
        ("pong", "pong", "classic"),
        ("MsPacman", "ms_pacman", "classic"),
        ("ms_pacman", "ms_pacman", "classic"),
        ("space-invaders", "space_invaders", "classic"),
        ("ALE/Pong-v5", "pong", "sticky"),
        ("PongNoFrameskip-v4", "pong", "classic"),
        ("PongNoFrameskip-v0", "pong", "sticky"),
    ],
)
def test_every_spelling_takes_four_frames_a_step(name, rom, protocol):
    plan = plan_for(name)
    env = make_env(plan.config, plan.spec, seed=0)
    assert find_game(name).rom == rom
    assert env.ale.getFloat("repeat_action_probability") == 0.25 * (protocol == "sticky")
    env.reset()
    before = env.ale.getEpisodeFrameNumber()
    env.step(0)
    assert env.ale.getEpisodeFrameNumber() - before == 4


def test_a_full_id_refuses_another_protocol():
    with pytest.raises(QfleetError, match="has the sticky protocol"):
        plan_for("ALE/Pong-v5", protocol="classic")


@pytest.mark.parametrize("name", ["combat", "Joust", "ALE/MazeCraze-v5", "warlords"])
def test_a_game_for_two_players_is_refused_in_one_line(tmp_path, name):
    command = [sys.executable, "-m", "qfleet", "train", name, "--in-process"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert f"{find_game(name).rom} needs two players" in line
    assert done.returncode
    assert not list(tmp_path.iterdir())


def test_the_score_is_neither_clipped_nor_cut_at_a_lost_life():
    config, rng = Config(env="space_invaders", life_loss_terminal=True), np.random.default_rng(0)
    envs, outcomes = EnvBatch(config, plan_for(config).spec, range(1), rng), []
    answer(envs)
    while not (outcomes and outcomes[-1].over):
        outcomes.append(answer(envs, int(rng.integers(6))))
    assert sum(outcome.terminal for outcome in outcomes) == 3
    assert {outcome.reward for outcome in outcomes} == {0, 1}
    assert (
        envs.episodes[0].score
        == sum(o.score for o in outcomes)
        >= 5 * sum(o.reward for o in outcomes)
    )


def test_a_lost_life_costs_reward_and_no_score():
    env = Atari("breakout", Config(env="", life_loss_terminal=True, life_loss_penalty=2), seed=0)
    env.reset()
    outcomes = [env.step(1)]  # it serves and stands still
    while not outcomes[-1].over:
        outcomes.append(env.step(1))
    assert [(o.reward, o.score) for o in outcomes if o.terminal] == [(-2, 0)] * 5
    assert all(o.reward == o.score for o in outcomes if not o.terminal)


def test_without_terminals_at_lost_lives_the_recipe_knows_nothing_of_them():
    assert plan_for("breakout").config.life_loss_penalty > 0
    assert plan_for("breakout", life_loss_terminal=False).config.life_loss_penalty == 0


def test_lost_lives_do_not_hide_that_there_has_been_no_reward(train):
    few = {"warmup": 900, "envs_per_actor": 1, "segment_steps": 50, "batch_size": 8}
    status = train("montezuma_revenge", preset="fast", steps=1000, **few).status()
    assert status["episodes"]
    assert "no reward" in status["symptoms"][0]


def test_the_frame_limit_is_no_terminal(monkeypatch):
    monkeypatch.setattr("qfleet_actors.envs.atari.MAX_FRAMES", 100)
    env = Atari("pong", Config(env="pong", noop_max=0), seed=0)
    env.reset()
    outcomes = [env.step(0) for _ in range(25)]
    assert [o.over for o in outcomes] == [False] * 24 + [True]
    assert not outcomes[-1].terminal


def test_a_policy_that_never_fires_is_cut_off_and_counted():
    config = Config(env="breakout", eval_episodes=3, eval_max_steps=200)
    rng, result = np.random.default_rng(0), Scores()
    envs = EnvBatch(config, plan_for(config).spec, range(2), rng)
    list(play(envs, lambda s: np.zeros((len(s), 4)), config, rng, result))
    assert result == Scores([0, 0, 0], capped=3, steps=600, infos=[{}] * 3)
