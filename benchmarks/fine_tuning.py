"""What `--from` keeps of a solved CartPole agent, and how much it saves on a changed task."""

import itertools
import tempfile
from pathlib import Path

import gymnasium

import qfleet
from benchmarks.options import Options

_FIRST_SEED = 21  # the settings were chosen on lower ones
_SOLVE = {"until_score": 475, "steps": 60_000, "eval_every": 2000}
_CHANGES = {"mild": {"length": 1.5, "force": 6.0}, "drastic": {"length": 3.0, "force": 4.0}}


def long_pole(length: float, force: float) -> gymnasium.Env:
    """CartPole has a length of 0.5 and a force of 10."""
    env = gymnasium.make("CartPole-v1")
    cart = env.unwrapped
    cart.length, cart.force_mag = length, force
    cart.polemass_length = cart.masspole * cart.length
    return env


def measure(options: Options) -> dict:
    return {
        f"seed_{seed}": one_seed(seed) for seed in range(_FIRST_SEED, _FIRST_SEED + options.seeds)
    }


def one_seed(seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        outs = (Path(folder, str(n)) for n in itertools.count())

        def train(target: object, **settings: object) -> qfleet.Run:
            usual = {"seed": seed, "in_process": True, "progress": False, "out": next(outs)}
            return qfleet.train(target, **usual | settings)

        source = train("CartPole-v1")
        same = train("CartPole-v1", from_run=source, steps=20_000, eval_every=2000).metrics()
        figures = {
            f"lowest_{score}": min(record[score] for record in same if record.get(score))
            for score in ("eval_score", "train_score")
        }
        for change, env_args in _CHANGES.items():
            policy = qfleet.load_policy(source, env=long_pole, env_args=env_args)
            figures[f"{change}_untuned_score"] = policy.evaluate(seed=seed).mean
            for name, start in (("tuned", {"from_run": source}), ("fresh", {})):
                status = train(long_pole, env_args=env_args, **start, **_SOLVE).status()
                figures[f"{change}_{name}_steps"] = status["solved"] and status["eval_at_steps"]
        return figures
