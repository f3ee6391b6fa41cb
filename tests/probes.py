"""Small environments with known answers, and helpers that many tests share."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from qfleet.api import plan_only
from qfleet_actors.envs.base import Outcome, random_action
from qfleet_actors.envs.catalog import make_env
from qfleet_actors.nstep_buffer import NStepBuffer
from qfleet_core.agent import td
from qfleet_core.data.spec import Spec
from qfleet_core.data.transitions import Transitions
from qfleet_core.settings.config import Config
from qfleet_replay.draw import Draw
from qfleet_replay.protocol import Drawn
from qfleet_replay.shard import Shard


class Numbered(gymnasium.Env):
    """Observations are (environment, episode, step), and the reward is the step's number.

    Episodes last 1 to 7 steps. Even ones terminate and odd ones are truncated.
    """

    observation_space = spaces.Box(0, 2**24, (3,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.name, self.episode = seed % 2**24, -1
        self.episode += 1
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length(self.name, self.episode)
        odd = self.episode % 2 == 1
        return self.observe(), float(self.t), over and not odd, over and odd, {}

    def observe(self):
        return np.array([self.name, self.episode, self.t], np.float32)

    @staticmethod
    def length(name, episode):
        return 1 + (name + 3 * episode) % 7


class Constant(gymnasium.Env):
    """Reward 1 for ever. Step 5 is a time limit, or a true terminal."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, terminal=False):
        self.terminal = terminal

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        over = self.t == 5
        return np.ones(1, np.float32), 1.0, over and self.terminal, over and not self.terminal, {}


class PixelCatch(gymnasium.Env):
    """A ball falls down one of 4 columns. Catching it gives 1 and missing it -1."""

    action_space = spaces.Discrete(3)

    def __init__(self, cell=1):
        self.cell = cell
        self.observation_space = spaces.Box(0, 255, (1, 5 * cell, 5 * cell), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.ball, self.paddle = 0, *self.np_random.integers(4, size=2)
        return self.observe(), {}

    def step(self, action):
        self.paddle = min(3, max(0, self.paddle + action - 1))
        self.row += 1
        over = self.row == 3
        return self.observe(), over * (1.0 if self.ball == self.paddle else -1.0), over, False, {}

    def observe(self):
        grid = np.zeros((1, 5, 5), np.uint8)
        grid[0, self.row, self.ball], grid[0, 3, self.paddle] = 255, 160
        return grid.repeat(self.cell, 1).repeat(self.cell, 2)


class Cue(gymnasium.Env):
    """One step: one of three observations says which action pays."""

    def __init__(self, space, cues, first_action=0):
        self.observation_space, self.cues = space, cues
        self.action_space = spaces.Discrete(3, start=first_action)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(3))
        return self.cues[self.cue], {}

    def step(self, action):
        assert self.action_space.contains(action)
        return (
            self.cues[self.cue],
            float(action - self.action_space.start == self.cue),
            True,
            False,
            {},
        )


class Faulty(Constant):
    """Goes wrong from its step `after` on."""

    def __init__(self, fault="raise", after=0):
        super().__init__()
        self.fault, self.left = fault, after

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.left -= 1
        if self.left < 0:
            if self.fault == "raise":
                raise ZeroDivisionError("the user's own bug")
            observation = observation * (np.nan if self.fault == "observation" else 1)
            reward = {"reward": np.inf, "huge": 1e30}.get(self.fault, reward)
        return observation, reward, *rest


class Slow(Numbered):
    def __init__(self, seconds=0.002):
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


class Static(Constant):
    """Pictures that do not compress, as from a camera."""

    def __init__(self, side):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (side, side, 4), np.uint8)
        self.pictures = np.random.default_rng(0).integers(256, size=(2, side, side, 4), dtype="u1")

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.pictures[0], {}

    def step(self, action):
        self.t += 1
        return self.pictures[self.t % 2], 1.0, False, False, {}


def plan_for(target, /, **settings):
    return plan_only(target, **{"in_process": True, "seed": 0} | settings)


def answer(envs, action=None):
    """What a batch's first environment gives for this action, or for a reset."""
    envs.reset(0) if action is None else envs.step(0, action)
    ((_, result),) = envs.results()
    return result


def segment_of_play(plan, steps, seed=0):
    env, rng = make_env(plan.config, plan.spec, seed), np.random.default_rng(seed)
    buffer = NStepBuffer(plan.spec, plan.config.gamma, plan.config.n_step)
    buffer.begin(env.reset())
    for _ in range(steps):
        outcome = env.step(action := random_action(env, rng))
        buffer.add(action, outcome, 0.0, 0.0)
        if outcome.over:
            buffer.begin(env.reset())
    return Transitions.join([buffer.cut(steps)[:2]])


def draw_of_play(plan, steps, seed=0):
    probabilities = np.random.default_rng(seed).uniform(0.1, 1, steps)
    part = Drawn(0, 0, segment_of_play(plan, steps, seed), np.arange(steps), probabilities)
    return Draw({0: part}, {0: np.arange(steps)}, np.ones(1))


def decode(segment, spec):
    out = np.empty((2, len(segment), *spec.shape), spec.dtype)
    segment.decode(spec, slice(None), np.arange(len(segment)), *out)
    return out


NUMBERS = Spec("vector", (1,), "float32", actions=2)


def numbers(first, count):
    """A segment whose observations, and rewards, count up from `first`."""
    buffer = NStepBuffer(NUMBERS, gamma=1, n_step=1)
    buffer.begin(np.float32([first]))
    for number in range(first, first + count):
        buffer.add(0, Outcome(np.float32([number + 1]), 0, number, False, False), 0, 0)
    return Transitions.join([buffer.cut(count)[:2]])


def numbers_in(segment):
    before, after = decode(segment, NUMBERS)[..., 0]
    np.testing.assert_array_equal([before, after - 1], [segment.rows["reward"]] * 2)
    return before.astype(int)


def make_shard(port, seed=0, folder=None, **settings):
    config = Config(env="", **{"replay": "prioritized", "samples_per_insert": "off"} | settings)
    return Shard(config, NUMBERS, port, np.random.default_rng(seed), folder=folder)


def serve(*shards):
    for shard in shards:
        while shard.step() is None:
            pass


def trouble(place):
    """Goes wrong once, here and in this process, when a test has left a file that says so."""
    order = Path(os.environ["TROUBLE"]) / f"{os.getpid()}.{place}"
    if order.exists():
        what = order.read_text()
        order.unlink()
        time.sleep(float(what))
        raise TimeoutError("100% of the simulator's answers are late")


class Troubled(Numbered):
    def reset(self, **options):
        trouble("reset")
        return super().reset(**options)

    def step(self, action):
        trouble("step")
        slow = Path(os.environ["TROUBLE"]) / f"{os.getpid()}.slow"
        time.sleep(1 if slow.exists() else 0.002)
        return super().step(action)


def troubled_loss(batch, online, target):
    trouble("loss")
    error = td.take(online(batch.s_tm1), batch.a_tm1) - batch.r_t
    return error**2, error.abs()
