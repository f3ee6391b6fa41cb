"""The command line. Each command imports what it needs, so that the quick ones stay quick."""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from qfleet import status_view
from qfleet.run import LIVE, Run
from qfleet.sweep_folder import Sweep
from qfleet.sweeps import view as sweep_view
from qfleet_core.errors import QfleetError, did_you_mean, require_supported_system

if TYPE_CHECKING:
    from qfleet.policy import Policy

_TARGET = "an Atari game, a Gymnasium id, module:factory, file.py:factory or a YAML config"
_BUDGET = {"steps": "N", "episodes": "N", "time": "SECONDS", "until_score": "X"}
_PLACEMENT = {"actors": "N|auto", "shards": "N", "device": "auto|cpu|cuda", "address": "ADDR"}
_LEARNING = {
    "preset": "NAME",
    "from_run": "RUN",
    "out": "RUN",
    "seed": "N",
    "gamma": "X",
    "n_step": "N",
    "samples_per_insert": "X|off",
    "warmup": "N",
    "capacity": "N",
    "protocol": "classic|sticky",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        require_supported_system()
        try:
            options = _parse(arguments)
            options.command(options)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough; Python would flush once more on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except QfleetError as error:
        print(f"qfleet: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message.rstrip('.')}. See `{self.prog} --help`.\n")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="qfleet", description="Distributed deep Q-learning.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[[argparse.Namespace], None], takes_run: bool = True) -> _Parser:
        name, text = command.__name__.strip("_"), command.__doc__
        sub: _Parser = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        sub.set_defaults(command=command, parser=sub)
        if takes_run:
            sub.add_argument("run", metavar="RUN", help="a run folder")
        return sub

    train = add(_train, takes_run=False)
    train.add_argument("target", metavar="TARGET", help=_TARGET)
    resume, sweep = add(_resume), add(_sweep, takes_run=False)
    _add_grid_options(sweep)
    for sub in (train, sweep):
        sub.add_argument("--dry-run", action="store_true", help="Print the plan and start nothing.")
    if arguments[:1] in (["train"], ["resume"], ["sweep"]):
        _add_settings(train, _BUDGET | _PLACEMENT | _LEARNING)
        _add_settings(resume, _BUDGET | _PLACEMENT)
        common = {key: value for key, value in _LEARNING.items() if key not in ("out", "seed")}
        _add_settings(sweep, _BUDGET | _PLACEMENT | common)

    status = add(_status, takes_run=False)
    status.add_argument("--watch", action="store_true", help="keep showing it until it ends")
    status.add_argument("--json", action="store_true")
    add(_scale).add_argument("--actors", metavar="N|auto", required=True)
    for sub in (status, add(_stop, takes_run=False)):
        sub.add_argument("run", metavar="RUN|DIR", help="the folder of a run or of a sweep")

    evaluate = add(_eval)
    evaluate.add_argument("--episodes", metavar="N")
    _add_policy_options(evaluate)
    evaluate.add_argument("--epsilon", metavar="X", help="the share of random actions")
    evaluate.add_argument("--seed", metavar="N")
    evaluate.add_argument("--video", metavar="FILE", help="also write an episode: .mp4 or .gif")
    evaluate.add_argument("--json", action="store_true")
    _add_set(evaluate, "A change of the environment, such as env_args.NAME=VALUE.")
    report = add(_report, takes_run=False)
    report.add_argument("runs", metavar="RUN|DIR", nargs="+", help="folders of runs or sweeps")
    report.add_argument("--out", metavar="FILE.html|FILE.csv|FILE.json", default="report.html")
    export = add(_export)
    export.add_argument("--out", metavar="FILE.onnx", required=True)
    _add_policy_options(export)

    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        hint = did_you_mean(unknown[0], options.parser._option_string_actions)
        raise QfleetError(f"Unknown option {unknown[0]}.{hint}")
    return options


def _add_grid_options(parser: argparse.ArgumentParser) -> None:
    games = "; or atari5, atari10 or atari57"
    parser.add_argument("targets", metavar="TARGET", nargs="+", help=_TARGET + games)
    parser.add_argument("--out", metavar="DIR", required=True, help="The sweep's folder.")
    parser.add_argument(
        "--seeds", metavar="N|A,B,...", default="1", help="Seeds 1 to N, or those listed."
    )
    parser.add_argument(
        "--vary",
        metavar="KEY=A,B",
        nargs="+",
        action="extend",
        default=[],
        help="Values to try, such as lr=1e-3,3e-4 or 'hidden=[64],[64,64]'. Several make a grid.",
    )
    parser.add_argument(
        "--parallel", metavar="N", type=int, help="Runs at a time. By default, as many as fit."
    )


def _add_policy_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", metavar="best|latest|N", help="N is an update count")
    for code in ("env", "network", "head"):
        parser.add_argument(f"--{code}", metavar="FILE.py:NAME", help="if your own has moved")


def _add_settings(parser: argparse.ArgumentParser, flags: dict[str, str]) -> None:
    from qfleet_core.settings.config import Config

    def flag(key: str, **how: Any) -> None:
        text = " ".join(str(Config.model_fields[key].description).split())
        name = f"--{key.removesuffix('_run').replace('_', '-')}"
        parser.add_argument(
            name, dest=f"setting.{key}", default=argparse.SUPPRESS, help=text, **how
        )

    for key, metavar in flags.items():
        flag(key, metavar=metavar)
    flag("in_process", action="store_true")
    _add_set(parser, "Any other setting, such as lr=1e-4 or env_args.NAME=VALUE.")


def _add_set(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument(
        "--set", metavar="KEY=VALUE", nargs="+", action="extend", default=[], help=text
    )


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    from qfleet_core.settings import config_file
    from qfleet_core.settings.config import Config

    flags = {k.removeprefix("setting."): v for k, v in vars(options).items() if "." in k}
    others = config_file.assignments(options.set)
    for key in flags.keys() & others.keys():
        raise QfleetError(f"{key} is set twice.")
    Config(**{"env": ""} | flags | others)  # a mistake shows before the slow imports
    return flags | others


def _train(options: argparse.Namespace) -> None:
    """Train an agent."""
    settings = _settings(options)
    from qfleet import api
    from qfleet.planning import summary

    if options.dry_run:
        print(summary.dry_run(api.plan_only(options.target, **settings)), end="")
    else:
        api.train(options.target, **settings)


def _resume(options: argparse.Namespace) -> None:
    """Go on with a run that was stopped, was killed or has a new budget."""
    settings = _settings(options)
    from qfleet import api

    api.resume(options.run, **settings)


def _sweep(options: argparse.Namespace) -> None:
    """Train every combination of targets, seeds and varied settings, or go on with that."""
    settings = _settings(options)
    from qfleet.sweeps import api, grid

    seeds, vary = grid.parse_seeds(options.seeds), grid.parse_vary(options.vary)
    if "out" in settings:
        raise QfleetError("out is set twice.")
    settings |= {"out": options.out, "seeds": seeds, "vary": vary, "parallel": options.parallel}
    api.sweep(options.targets, dry_run=options.dry_run, **settings)


def _status(options: argparse.Namespace) -> None:
    """Show how a run is doing and what holds it back, or how far a sweep is."""
    folder = _run_or_sweep(options.run)
    lines = sweep_view.full if isinstance(folder, Sweep) else status_view.full
    redraw = options.watch and sys.stdout.isatty() and not options.json
    while True:
        status = folder.status()
        text = json.dumps(status) if options.json else "\n".join(lines(status))
        print("\x1b[H\x1b[J" * redraw + text, flush=True)
        if not options.watch or status["state"] not in LIVE:
            return
        time.sleep(1)


def _scale(options: argparse.Namespace) -> None:
    """Change the number of actors in a live run."""
    Run(options.run).scale(options.actors)
    print(f"Asked for {options.actors} actors.")


def _stop(options: argparse.Namespace) -> None:
    """End a live run, with a checkpoint and an evaluation of it, or a sweep and its runs."""
    folder = _run_or_sweep(options.run)
    folder.stop()
    status = folder.status()
    if isinstance(folder, Sweep):
        print(sweep_view.ending(status))
    else:
        print(f"The run has {status['state']}, at {status['steps']:,} steps.")


def _run_or_sweep(path: str) -> Run | Sweep:
    return Sweep(path) if Sweep(path).exists() else Run(path)


def _eval(options: argparse.Namespace) -> None:
    """Play a run's policy and print its score."""
    Run(options.run).about()  # a wrong folder shows before the slow imports
    settings = _settings(options)
    if options.video:
        from qfleet.results import destination, encoder

        destination.require_destination(Path(options.video), *encoder.SUFFIXES)
    import torch

    from qfleet_actors.envs.catalog import find_game

    torch.set_num_threads(1)  # the batches are too small to share out
    policy = _policy(options)
    config = policy.evaluation_config(options.episodes, options.epsilon, options.seed, settings)
    result = policy.play(config)
    facts = {
        "mean": result.mean,
        "std": statistics.pstdev(result.scores),
        "scores": result.scores,
        "capped": result.capped,
        "info": result.info,
        "updates": policy.updates,
        "epsilon": config.eval_epsilon,
        "max_steps": config.eval_max_steps,
        "protocol": config.protocol if find_game(config.env) else None,
    }
    print(json.dumps(facts) if options.json else "\n".join(status_view.evaluation(facts)))
    if options.video:
        from qfleet.results.video import write_video

        write_video(policy, config, Path(options.video))
        print(f"Wrote {options.video}", file=sys.stderr if options.json else sys.stdout)


def _report(options: argparse.Namespace) -> None:
    """Compare runs: a page with their curves, or a table of their final scores."""
    from qfleet.results.report import write_report

    for note in write_report([Run(path) for path in options.runs], Path(options.out)):
        print(note)
    print(f"Wrote {options.out}")


def _export(options: argparse.Namespace) -> None:
    """Write a run's policy as an ONNX model."""
    Run(options.run).about()
    from qfleet.results.export import write_onnx

    write_onnx(_policy(options), Path(options.out))
    print(f"Wrote {options.out}")


def _policy(options: argparse.Namespace) -> Policy:
    from qfleet.policy import load_policy

    choices = {key: getattr(options, key) for key in ("checkpoint", "env", "network", "head")}
    return load_policy(options.run, **choices, warn=_warn)


def _warn(message: str) -> None:
    print(f"qfleet: {message}", file=sys.stderr)
