"""What only a real GPU can show: the real command, with its whole fleet on Ray.

pytest collects this file only by name, as `make gpu-check` does. With CHECK_DEVICE=cpu, the
presets and the fleet run with a CPU learner instead, which tries the checks themselves.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import qfleet
from qfleet.planning.presets import PRESETS

DEVICE = os.environ.get("CHECK_DEVICE", "cuda")
QFLEET = (sys.executable, "-m", "qfleet")
PATIENCE = 90 if DEVICE == "cuda" else 300  # seconds for a start, a restart or an end
UPDATES = 500 if DEVICE == "cuda" else 20
CATCH = f"{Path(__file__).with_name('probes.py')}:PixelCatch"


class Training:
    """A run of the command, seen through its status."""

    def __init__(self, folder, *arguments):
        self.run, self._log = qfleet.Run(folder), folder.with_suffix(".log")
        with self._log.open("w") as log:
            command = [*QFLEET, *map(str, arguments)]
            self._process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()  # its Ray ends with it
        self._process.wait()
        print(self._log.read_text()[-3000:])

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(qfleet.QfleetError):  # the folder is not there yet
                if (status := self.run.status())["state"] == "running" and condition(status):
                    return status
            time.sleep(0.2)
        pytest.fail("the run ended too soon" if self._process.poll() is not None else "timed out")

    def ended(self, seconds=PATIENCE):
        assert self._process.wait(seconds) == 0
        assert f"learner on {DEVICE}, on Ray" in self._log.read_text()
        status = self.run.status()
        assert math.isfinite(status["loss"])
        return status

    def stop(self):
        self.run.stop(PATIENCE)
        return self.ended()


def train(tmp_path, env, *options):
    return Training(tmp_path / "run", "train", env, "--out", tmp_path / "run", *options)


def learner_in(status):
    return next(role for role in status["roles"] if role["role"] == "learner")


@pytest.mark.parametrize("preset", PRESETS)
def test_presets(tmp_path, preset):
    env = "seaquest" if "network" in PRESETS[preset] else "CartPole-v1"
    options = ("--preset", preset, "--device", DEVICE, "--steps", "1e9", "--warmup", 2000)
    brief = ("capacity=50000", "eval_share=1", "eval_episodes=1", "eval_max_steps=200")
    with train(tmp_path, env, *options, "--set", *brief) as training:
        training.until(lambda s: s["updates"] >= UPDATES and s["eval_score"] is not None)
        status = training.stop()
    assert (status["state"], status["restarts"]) == ("stopped", 0)
    assert status["loss"] > 0
    assert math.isfinite(status["mean_max_q"])


def test_fleet(tmp_path):
    """It learns, grows, outlives its learner and is resumed."""
    options = ("--device", DEVICE, "--actors", 1, "--shards", 2, "--steps", "1e9", "--seed", 1)
    with train(tmp_path, CATCH, *options, "--set", "checkpoint_every=1") as training:
        training.until(lambda s: (s["eval_score"] or 0) > 0.8)
        training.run.scale(2)
        before = training.until(
            lambda s: sum(r["role"] == "actor" and r["rate"] > 0 for r in s["roles"]) == 2
        )
        os.kill(learner_in(before)["pid"], signal.SIGKILL)
        back = training.until(lambda s: s["restarts"] and learner_in(s)["rate"])
        training.until(lambda s: s["updates"] >= max(before["updates"], back["updates"]) + UPDATES)
        stopped = training.stop()
    assert stopped["restarts"] == 1

    with Training(tmp_path / "run", "resume", training.run.path) as training:
        training.until(lambda s: s["updates"] >= stopped["updates"] + UPDATES)
        training.stop()
    assert qfleet.load_policy(training.run).evaluate(50, seed=0).mean > 0.8


# From here on, neither a preset nor a device is named.


def test_pong(tmp_path):
    with train(tmp_path, "pong", "--until-score", 18, "--time", 420, "--seed", 1) as training:
        status = training.ended(420 + PATIENCE)
    assert status["solved"]
    assert status["restarts"] == 0


# Random play scores about 1, 70 and 160.
@pytest.mark.parametrize(("game", "score"), [("breakout", 10), ("seaquest", 250), ("qbert", 500)])
def test_games(tmp_path, game, score):
    brief = ("--set", "eval_episodes=3", "eval_max_steps=3000")
    with train(tmp_path, game, "--steps", 400_000, "--time", 140, "--seed", 1, *brief) as training:
        status = training.ended(190)
    assert training.run.settings()["preset"] == "long"
    assert status["restarts"] == 0
    assert status["train_score"] >= score


def test_benchmark():
    command = (sys.executable, "-m", "benchmarks", "learner", "--json")
    root = Path(__file__).parents[1]
    output = subprocess.check_output(command, cwd=root, text=True, timeout=480)
    print(figures := json.loads(output.splitlines()[-1]))
    assert figures["device"] != "cpu"
    assert min(figures["qfleet_over"].values()) > 1
