"""Environments as users write them. Most are a quiz: name the door that the observation shows."""

import fcntl
import os
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces

DOORS = 3
STEPS = 5  # in an episode, so the best score is 5 and chance has 1.7


def one_hot(quiz):
    return np.eye(DOORS, dtype=np.float32)[quiz.door]


def floats(*shape, dtype=np.float32):
    return spaces.Box(-np.inf, np.inf, shape, dtype)


class Quiz(gymnasium.Env):
    def __init__(self, space=None, show=one_hot, pay=float):
        self.observation_space = floats(DOORS) if space is None else space
        self.action_space = spaces.Discrete(DOORS)
        self.show, self.pay = show, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = self.hits = 0
        return self.ask(), {}

    def ask(self):
        self.door = int(self.np_random.integers(DOORS))
        return self.show(self)

    def step(self, action):
        hit = int(action == self.door)
        self.t, self.hits = self.t + 1, self.hits + hit
        return self.ask(), self.pay(hit), self.t == STEPS, False, {}


def picture(quiz, side, brightness=200):
    image = np.zeros((side, side), np.float32)
    image[2:6, 2 + 4 * quiz.door : 6 + 4 * quiz.door] = brightness
    return image


class Guarded(Quiz):
    """The door that pays most is locked half of the time, and trying it then is an error.

    An episode's last observation has no mask. The best score is 7.5.
    """

    def __init__(self, place="info"):
        super().__init__()
        self.place = place
        if place == "observation":
            self.observation_space = spaces.Dict(x=floats(1), action_mask=spaces.MultiBinary(DOORS))
        if place == "method":
            self.action_masks = lambda: list(self.open)

    def ask(self):
        self.open = np.array([self.np_random.random() < 0.5, True, True]) & (self.t < STEPS)
        self.info = {"action_mask": self.open} if self.place == "info" and self.t < STEPS else {}
        if self.place == "observation":
            return {"x": np.float32([self.t]), "action_mask": self.open.astype(np.int8)}
        return np.float32([self.t, 0, 0])

    def reset(self, **options):
        return super().reset(**options)[0], self.info

    def step(self, action):
        if not self.open[action]:
            raise ValueError("that door is locked")
        self.t += 1
        return self.ask(), (2.0, 1.0, 0.0)[action], self.t == STEPS, False, self.info


class Switches(Quiz):
    """Each door has a combination of its own."""

    def __init__(self, actions, answers):
        super().__init__()
        self.action_space, self.answers = actions, answers

    def step(self, action):
        assert self.action_space.contains(action)
        return super().step(self.door if np.array_equal(action, self.answers[self.door]) else -1)


class Forgetful(Quiz):
    """It asks for the door of the step before."""

    def ask(self):
        shown = int(self.np_random.integers(DOORS))
        self.door, self.shown = self.shown if self.t else shown, shown
        return np.eye(DOORS, dtype=np.float32)[shown]


class Accounting(Quiz):
    def step(self, action):
        *step, _ = super().step(action)
        info = {"cost": np.float32(2), "hits": self.hits, "note": "text", "odd": np.nan}
        return *step, info | ({"success": self.hits == STEPS} if step[2] else {})


class Remote(Quiz):
    """Waits as on a socket. Its info says where it runs."""

    def __init__(self, seconds=0.002, fault=None):
        super().__init__()
        self.seconds, self.fault = seconds, fault

    def step(self, action):
        time.sleep(self.seconds * self.np_random.uniform(0.5, 1.5))
        if self.fault == "exit":
            os._exit(1)
        if self.fault == "raise":
            raise KeyError("the user's own bug")
        *step, _ = super().step(action)
        return *step, {"pid": os.getpid(), "torch": "torch" in sys.modules}


class Counting(Remote):
    """Its observation is its process and the steps and resets that it has made."""

    calls = 0

    def ask(self):
        super().ask()
        self.calls += 1
        return np.float32([os.getpid(), 0, self.calls])


class Licensed(Quiz):
    """Only one at a time may hold each file."""

    def __init__(self, path):
        super().__init__()
        self.file = open(path, "w")  # noqa: SIM115, PTH123
        fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def close(self):
        self.file.close()


def own_port(folder, env_index):
    return Licensed(f"{folder}/{env_index}")


_THE_QUIZ = Quiz()


def the_same_object():
    return _THE_QUIZ


class OnAGlobal(Quiz):
    """A library with one simulation for the whole process, and no complaint at a second user."""

    def reset(self, *, seed=None, options=None):
        return _THE_QUIZ.reset(seed=seed)

    def step(self, action):
        return _THE_QUIZ.step(action)
