"""What a growing fleet yields and costs: real actors on Ray, and then 2,000 stand-ins."""

import time

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

from benchmarks import stand_ins
from benchmarks.options import Options
from benchmarks.training import await_actors, training

SLEEP_SECONDS = 0.02
_SETTINGS = ("eval_share=0", "env_processes=false")  # it is the actors that are to be counted
SIZES = (1, 8, 48)
# The ratio falls as the fleet grows, so that the learner makes the same updates at every size.
# Whatever more it spends is then bookkeeping.
_SAMPLES_AN_INSERT_OF_ONE_ACTOR = 96


class Sleepy(gymnasium.Env):
    """It waits as a remote simulator does, so a few cores can carry many actors."""

    observation_space = spaces.Box(0, 1, (8,))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(8, np.float32), {}

    def step(self, action):
        time.sleep(SLEEP_SECONDS)
        observation = self.np_random.random(8, np.float32)
        return observation, float(action == 0), observation[0] < 0.02, False, {}


def measure(options: Options) -> dict:
    sizes = {count: _fleet_of(count, 6 * options.seconds) for count in SIZES}
    one, few, many = sizes.values()
    return {
        **{f"{count} actors": figures for count, figures in sizes.items()},
        "share_of_linear": many["steps_per_second"] / one["steps_per_second"] / SIZES[-1],
        "for_each_further_actor": {
            cost: (many[cost] - few[cost]) / (SIZES[-1] - SIZES[1])
            for cost in ("driver_percent_of_a_core", "learner_percent_of_a_core")
        },
        "stand_ins": stand_ins.measure(3 * options.seconds),
    }


def _fleet_of(actors: int, seconds: float) -> dict[str, float]:
    fleet = ("--actors", str(actors), "--device", "cpu", "--warmup", "100")
    ratio = ("--samples-per-insert", str(_SAMPLES_AN_INSERT_OF_ONE_ACTOR / actors))
    with training(f"{__name__}:Sleepy", *fleet, *ratio, "--set", *_SETTINGS) as run:
        await_actors(run, actors)
        time.sleep(10)
        before = run.status()
        learner = psutil.Process(next(r["pid"] for r in before["roles"] if r["role"] == "learner"))
        (driver,) = (child for child in psutil.Process().children() if "train" in child.cmdline())
        driver.cpu_percent(), learner.cpu_percent()
        time.sleep(seconds)
        after, costs = run.status(), (driver.cpu_percent(), learner.cpu_percent())
    span = after["wall_seconds"] - before["wall_seconds"]
    return {
        **{f"{key}_per_second": (after[key] - before[key]) / span for key in ("steps", "updates")},
        "driver_percent_of_a_core": costs[0],
        "learner_percent_of_a_core": costs[1],
    }
