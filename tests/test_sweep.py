import dataclasses
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import qfleet
from live import Live, role_in, wait_for
from qfleet import QfleetError, Run, api
from qfleet.cli import main
from qfleet.planning import hardware
from qfleet.planning.hardware import Hardware
from qfleet.planning.plan import make_plan
from qfleet.sweep_folder import Sweep
from qfleet.sweeps import grid, packing
from qfleet.sweeps.job import Job

ENVIRONMENT = """
import time
from pathlib import Path
from gymnasium.envs.classic_control import CartPoleEnv

class Held(CartPoleEnv):
    '''Once the third run has a folder, it crawls for as long as the file `hold` is there.'''

    def __init__(self, note):
        super().__init__()

    def step(self, action):
        if Path("hold").exists() and len(list(Path("sweep").glob("*/run.json"))) > 2:
            time.sleep(0.005)
        return super().step(action)

class Slow(CartPoleEnv):
    def step(self, action):
        time.sleep(0.01)
        return super().step(action)
"""
SMALL = {"device": "cpu", "hidden": 8, "eval_episodes": 2}


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(run):
    from qfleet.checkpoints import Checkpoints

    arrays = Checkpoints(run).pick("latest", print).arrays
    return {name: array.tobytes() for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("atari57 --seeds 100 --vary n_step=1,3", "11,600 runs, and a sweep takes at most 10,000"),
        ("--seeds 99999999999999999999999", "seeds takes from 1 to 10,000 values"),
        ("--seeds 0", "seeds takes from 1 to 10,000 values"),
        ("--seeds three", "--seeds takes a count"),
        ("--seeds 1,2,1", "seed has the value 1 twice"),
        ("--vary n_step=1,2 --vary n_step=3", "n_step is varied twice"),
        ("--vary n_step=1,2 --vary n-step=3", "n_step is varied twice"),
        ("--vary gamma=0.9,0.99 --gamma 0.5", "gamma is both set and varied"),
        ("--vary env_args.a=1,2 --set env_args.a=3", "env_args.a is both set and varied"),
        ("--vary lr=1e-3,0.001", "lr has the value 0.001 twice"),
        ("--vary lr=1e-3,fast", "lr cannot be 'fast'"),
        ("--vary lr=1e-3,", "no empty value"),
        ("--vary lr.x=1,2", "lr cannot be"),
        ("--vary lrr=1,2", "Did you mean 'lr'?"),
        ("--vary seed=1,2", "seed comes from --seeds"),
        ("--vary network=mlp,nature", "network=nature: The nature network needs images"),
        ("--vary env_args.wind=1,2", "env_args.wind=1: "),
        ("pnog", "Did you mean 'pong'?"),
        ("CartPole-v1", 'targets has the value "CartPole-v1" twice'),
        ("--parallel 0", "parallel is a count of runs"),
    ],
)
def test_a_bad_grid_gets_one_line_and_writes_nothing(
    tmp_path, monkeypatch, capsys, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    assert main(["sweep", "CartPole-v1", *arguments.split(), "--out", "sweep"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_values_keep_their_brackets_quotes_and_types():
    pairs = ["hidden=[64,32],(8,4),16", "env_args.a=it's,'x,y',off,1e-3,null", "loss=f.py:g,mse"]
    made = grid.make_grid("atari5", [7], grid.parse_vary(pairs), {})
    assert len(made.variants) == 5 * 3 * 5 * 2
    assert {v.config.hidden for v in made.variants} == {(64, 32), (8, 4), (16,)}
    assert {v.config.env_args["a"] for v in made.variants} == {"it's", "x,y", "off", 0.001, None}
    assert {v.config.loss for v in made.variants} == {"f.py:g", "mse"}


def test_a_killed_sweep_ends_its_runs_and_goes_on_with_nothing_repeated(
    tmp_path, monkeypatch, capsys, train
):
    monkeypatch.chdir(tmp_path)
    Path("envs.py").write_text(ENVIRONMENT)
    Path("hold").touch()
    command = ["sweep", "envs.py:Held", "--out", "sweep", "--parallel", "1", "--steps", "800"]
    command += ["--vary", "env_args.note=../up,.. up", "hidden=[8,8],4", "--device", "cpu"]
    command += ["--samples-per-insert", "2", "--set", "eval_episodes=1", "env_processes=false"]
    with Live("sweep", *command, "--seeds", "2") as live:
        sweep = Sweep("sweep")

        def part_way():
            rows = sweep.status()["runs"] if sweep.exists() else []
            return [row for row in rows if row["state"] == "running" and row["steps"]]

        wait_for(
            lambda: len(list(sweep.path.glob("*/run.json"))) == 3 and part_way(), "a third run"
        )
        assert main([*command, "--seeds", "2"]) == 1
        assert "holds a sweep that is still going" in capsys.readouterr().err
        assert len(live.processes()) == 2
        live.process.kill()
        live.ended()
    status = sweep.status()
    assert [status["counts"][state] for state in ("finished", "stopped", "waiting")] == [2, 1, 5]
    first, second, cut, fresh = (Run(sweep.path / r["name"]) for r in status["runs"][::2])
    before, begun = snapshot(first) | snapshot(second), cut.metrics()
    fresh.path.mkdir()
    (fresh.path / "run.json").write_text("{}")  # as a kill at its very start leaves it

    Path("hold").unlink()
    assert main([*command, "--seeds", "3"]) == 0  # which adds four runs
    assert "Training 10 of 12 runs" in capsys.readouterr().out
    runs = [Run(path.parent) for path in tmp_path.rglob("run.json")]
    assert {run.path.parent for run in runs} == {sweep.path}
    stored = [run.settings() for run in runs]
    assert (
        len({(s["seed"], s["env_args"]["note"], *s["hidden"]) for s in stored}) == len(runs) == 12
    )
    assert all(run.status()["steps"] == 800 and run.status()["eval_is_final"] for run in runs)
    assert snapshot(first) | snapshot(second) == before
    assert cut.metrics()[: len(begun)] == begun
    # A worker's tenth run is what `train` would have made.
    last = Run(sweep.path / sweep.status()["runs"][-1]["name"])
    alone = train(
        "envs.py:Held", steps=800, seed=3, hidden=4, samples_per_insert=2, env_args={"note": ""}
    )
    assert weights(last) == weights(alone)

    before = snapshot(sweep)
    assert main([*command, "--seeds", "3"]) == 0
    assert main(["status", "sweep"]) == 0
    assert "12 of 12 runs done" in capsys.readouterr().out
    for changed, cause in (
        ([*command, "--gamma", "0.5"], "gamma is unset, not 0.5"),
        ([*command, "--vary", "n_step=1,2"], "--vary is"),
        (["train", "CartPole-v1", "--out", "sweep"], "holds a sweep, not a run"),
        (["resume", "sweep"], "holds a sweep, not a run"),
        (["sweep", "CartPole-v1", "--out", str(first.path)], "holds a run, not a sweep"),
    ):
        assert main(changed) == 1
        assert cause in capsys.readouterr().err
    assert snapshot(sweep) == before


def test_a_failed_run_is_named_while_the_others_go_on_until_a_stop(tmp_path, capsys):
    owner = os.getpid()

    def make(fate):
        if fate == "killed" and os.getpid() != owner:
            os.kill(os.getpid(), signal.SIGKILL)
        return CartPoleEnv()

    gymnasium.register("Fated-v0", make, max_episode_steps=20)  # which only this process knows
    sweep, vary = Sweep(tmp_path), {"env_args.fate": ["killed", "stopped", "left"]}
    with ThreadPoolExecutor() as threads:
        call = threads.submit(
            qfleet.sweep, "Fated-v0", vary=vary, out=tmp_path, parallel=1, steps="1e9", **SMALL
        )
        try:
            wait_for(
                lambda: call.done() or (sweep.exists() and sweep.status()["runs"][1]["score"]),
                "a score",
            )
            assert main(["status", str(tmp_path)]) == 0
        finally:
            assert main(["stop", str(tmp_path)]) == 0
    with pytest.raises(QfleetError, match=r"1 of 3 runs failed: .*fate=killed.*signal 9") as caught:
        call.result()
    assert [row["state"] for row in sweep.status()["runs"]] == ["failed", "stopped", "waiting"]
    stopped = caught.value.runs[1]
    assert qfleet.load_policy(stopped).updates == stopped.status()["updates"] > 0
    printed = capsys.readouterr().out
    assert "0 of 3 runs done, 1 running, 1 failed, about " in printed
    assert "over 1 run, with env_args.fate=stopped" in printed


def test_a_run_gets_only_what_is_left_of_its_time_and_then_its_score(tmp_path):
    def stop_in_an_hour(record):
        if record["kind"] == "eval" and record["updates"]:
            os.kill(os.getpid(), signal.SIGTERM)

    config = qfleet.Config(env=lambda: CartPoleEnv(), time="1h", in_process=True, seed=1, **SMALL)
    run = qfleet.train(config, out=tmp_path, callback=stop_in_an_hour, progress=False)
    before = run.status()
    run.write_status(before | {"wall_seconds": 3600})
    assert not before["eval_is_final"]

    Job(run, config, {}, None).carry_out(api.Slot(hardware.this_machine("cpu"), None))
    after = run.status()
    assert (after["reason"], after["steps"]) == ("Reached 3600 seconds.", before["steps"])
    assert after["eval_is_final"]
    assert run.settings()["time"] == 3600


def pack(cores, runs, gpus=0, memory=1e12, cluster=False, parallel=None, before=None, **settings):
    whole = Hardware(cores, bool(gpus), None, cluster)
    config = qfleet.Config(env="CartPole-v1", **settings)
    capacity = packing.Capacity(whole, gpus, memory)
    packed = packing.pack([(config, make_plan(config, whole))], runs, capacity, parallel, before)
    return dataclasses.replace(packed, fleets=not packed.in_process(config))


@pytest.mark.parametrize(
    ("given", "at_once", "cores", "fleets", "gpu_share"),
    [
        ({"cores": 2, "runs": 12}, 2, 1, False, 0),
        ({"cores": 64, "runs": 3}, 3, 21, True, 0),
        ({"cores": 64, "runs": 3, "in_process": True}, 3, 21, False, 0),
        ({"cores": 16, "runs": 12, "actors": 7}, 2, 8, True, 0),
        ({"cores": 8, "runs": 12, "cluster": True}, 4, 2, True, 0),
        ({"cores": 16, "runs": 12, "gpus": 1}, 4, 4, True, 0.25),
        ({"cores": 16, "runs": 12, "gpus": 2, "time": 60}, 2, 8, True, 1),
        ({"cores": 16, "runs": 12, "gpus": 1, "time": 60, "parallel": 3}, 3, 5, True, 0.333),
        (
            {"cores": 8, "runs": 12, "memory": 8e9, "capacity": "30M", "steps": "1e9"},
            2,
            4,
            False,
            0,
        ),
    ],
)
def test_runs_are_packed_to_fit(given, at_once, cores, fleets, gpu_share):
    assert pack(**given) == packing.Packing(at_once, cores, fleets, gpu_share)


def test_runs_with_a_time_budget_keep_their_share_from_one_command_to_the_next():
    first = pack(cores=16, runs=4, time=60)
    assert pack(cores=64, runs=1, time=60, before=first) == dataclasses.replace(first, at_once=1)
    assert pack(cores=64, runs=1, steps=60, before=first).cores == 64
    with pytest.raises(QfleetError, match="with 4 cores"):
        pack(cores=2, runs=1, time=60, before=first)
    with pytest.raises(QfleetError, match="room for 2 runs at a time, not 4"):
        pack(cores=2, runs=4, time=60, parallel=4)


def test_fleets_share_one_ray_and_end_with_a_killed_sweep(tmp_path):
    sweep = Sweep(tmp_path / "sweep")
    (tmp_path / "envs.py").write_text(ENVIRONMENT)
    command = ("sweep", f"{tmp_path}/envs.py:Slow", "--out", sweep.path, "--seeds", "2")
    command += ("--set", "env_processes=false")
    options = ("--actors", "1", "--parallel", "2", "--warmup", "64", "--device", "cpu")
    with Live(sweep.path, *command, *options, "--set", "dashboard=false", "eval_share=0") as live:

        def learning():
            assert live.process.poll() is None
            runs = [Run(path.parent) for path in sweep.path.glob("*/status.json")]
            return len(runs) == 2 and all(run.status()["updates"] for run in runs) and runs

        runs = wait_for(learning, "both runs to learn")
        family = live.processes()
        assert [process.name() for process in family].count("raylet") == 1
        learners = {role_in(run.status(), "learner")["pid"] for run in runs}
        assert len(learners & {process.pid for process in family}) == 2
        live.process.kill()
        live.ended()
    assert sweep.status()["counts"]["stopped"] == 2
