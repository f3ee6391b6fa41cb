"""Ray Tune searches qfleet's settings, and ASHA stops the trials that fall behind.

pip install "ray[tune]"
python examples/tune.py [--trials 12] [--steps 30000] [--out runs/tune]
"""

import argparse
from pathlib import Path

import ray
from ray import tune

import qfleet

SPACE = {"lr": tune.loguniform(1e-5, 1e-2), "n_step": tune.choice([1, 3, 5])}


def trial(settings: dict, steps: int, out: Path) -> None:
    def report(record: dict) -> None:
        # To stop a trial, Tune raises SystemExit here, and the run ends as `stopped`.
        if record["kind"] == "eval":
            tune.report({"score": record["eval_score"], "steps": record["steps"]})

    # In one process, a trial uses the one CPU that Tune has reserved for it.
    qfleet.train(
        "CartPole-v1",
        steps=steps,
        out=out / tune.get_context().get_trial_id(),
        in_process=True,
        device="cpu",
        progress=False,
        callback=report,
        **settings,
    )


def search(trials: int, steps: int, out: Path) -> None:
    scheduler = tune.schedulers.ASHAScheduler(
        time_attr="steps",
        grace_period=steps // 5,
        reduction_factor=2,
        max_t=steps + 1,  # a trial that gets this far ends by itself, with its final evaluation
    )
    results = tune.Tuner(
        tune.with_parameters(trial, steps=steps, out=out),
        param_space=SPACE,
        tune_config=tune.TuneConfig(
            metric="score", mode="max", scheduler=scheduler, num_samples=trials
        ),
        run_config=tune.RunConfig(storage_path=str(out), name="tune", verbose=0),
    ).fit()
    row = "{:>10}{:>8}{:>9}{:>7}  {}".format
    print(row("lr", "n_step", "steps", "score", "run"))
    scored = [result.metrics for result in results if "score" in result.metrics]
    for last in sorted(scored, key=lambda last: -last["score"]):
        lr, n_step = last["config"]["lr"], last["config"]["n_step"]
        cells = (f"{lr:.1e}", n_step, f"{last['steps']:,}", f"{last['score']:.0f}")
        print(row(*cells, out / last["trial_id"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--out", type=Path, default="runs/tune")
    options = parser.parse_args()
    ray.init(include_dashboard=False)
    search(options.trials, options.steps, options.out.absolute())
