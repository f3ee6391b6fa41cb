"""What `--from` keeps of a solved CartPole agent, and how much it saves on a changed task."""

import itertools
import tempfile
from pathlib import Path

import gymnasium

import qfleet
from benchmarks.options import Options

_FIRST_SEED = 31  # the settings were chosen on lower ones
_SOLVE = {"until_score": 475, "steps": 60_000, "eval_every": 2000}


def long_pole() -> gymnasium.Env:
    """A pole six times as long, on a cart with 40% of the force."""
    env = gymnasium.make("CartPole-v1")
    cart = env.unwrapped
    cart.length, cart.force_mag = 3.0, 4.0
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
        figures["changed_untuned"] = qfleet.load_policy(source, env=long_pole).evaluate().mean
        for name, start in (("tuned", {"from_run": source}), ("fresh", {})):
            status = train(long_pole, **start, **_SOLVE).status()
            figures[f"changed_{name}_steps"] = status["solved"] and status["eval_at_steps"]
        return figures
