"""The command line of the benchmarks."""

import argparse
import importlib
import json
import os

from benchmarks.options import Options
from qfleet.fleet.ray_session import ONE_THREAD

NAMES = (
    *("actor", "replay", "train", "scale", "learner", "startup", "precision", "wide"),
    *("faults", "ratio", "pace", "memory", "pong", "tasks", "sweep", "fine_tuning"),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("name", choices=NAMES)
    parser.add_argument("--no-peers", action="store_true", help="time qfleet alone, offline")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--seconds", type=float, default=5, help="the length of one measurement")
    parser.add_argument("--run", help="precision: the run folder of a trained agent")
    parser.add_argument(
        "--patience",
        type=float,
        help="stop a peer at this many times our time: 15 for pong, 3 for tasks",
    )
    parser.add_argument("--only", nargs="+", default=(), help="tasks: the names of some")
    parser.add_argument(
        "--seeds", type=int, default=5, help="pong, tasks and fine_tuning: how many"
    )
    arguments = parser.parse_args()
    os.environ.update(ONE_THREAD)  # a pool of threads spends CPU seconds on waiting
    rest = ("seconds", "run", "patience", "only", "seeds")
    options = Options(not arguments.no_peers, *(getattr(arguments, name) for name in rest))
    figures = importlib.import_module(f"benchmarks.{arguments.name}").measure(options)
    if arguments.json:
        print(json.dumps(figures))
    else:
        _show(figures)


def _show(figures: dict, indent: str = "") -> None:
    for name, value in figures.items():
        if isinstance(value, dict):
            print(f"{indent}{name}")
            _show(value, indent + "  ")
        elif isinstance(value, float):
            print(f"{indent + name:<44}{value:>12,.{0 if abs(value) >= 100 else 3}f}")
        else:
            print(f"{indent + name:<44}{value!s:>12}")


if __name__ == "__main__":
    main()
