"""What only a real GPU can show: the real command, with its whole fleet on Ray.

pytest collects this file only by name, as `make gpu-check` does. With CHECK_DEVICE=cpu, the
presets, the fleet and a tiny btr run with a CPU learner instead, which tries the checks themselves.
"""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qfleet
from benchmarks.learner import btr_rate
from live import PATIENCE, Live, role_in
from qfleet.planning.presets import PRESETS

DEVICE = os.environ.get("CHECK_DEVICE", "cuda")
UPDATES = 500 if DEVICE == "cuda" else 20
CATCH = f"{Path(__file__).with_name('probes.py')}:PixelCatch"


class Training(Live):
    def ended(self, seconds=PATIENCE):
        self.process.wait(seconds)
        assert super().ended() == 0
        assert f"learner on {DEVICE}, on Ray" in self.log.read_text()
        status = self.run.status()
        assert math.isfinite(status["loss"])
        return status

    def stop(self):
        self.run.stop(PATIENCE)
        return self.ended()


def train(tmp_path, env, *options):
    return Training(tmp_path / "run", "train", env, "--out", tmp_path / "run", *options)


@pytest.mark.parametrize("preset", PRESETS)
def test_presets(tmp_path, preset):
    env = "seaquest" if "network" in PRESETS[preset] else "CartPole-v1"
    options = ("--preset", preset, "--device", DEVICE, "--steps", "1e9", "--warmup", 2000)
    brief = ("capacity=50000", "eval_share=1", "eval_episodes=1", "eval_max_steps=200")
    brief += ("batch_size=8",) * (DEVICE == "cpu" and preset == "btr")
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
        os.kill(role_in(before, "learner")["pid"], signal.SIGKILL)
        back = training.until(lambda s: s["restarts"] and role_in(s, "learner")["rate"])
        training.until(lambda s: s["updates"] >= max(before["updates"], back["updates"]) + UPDATES)
        stopped = training.stop()
    assert stopped["restarts"] == 1

    with Training(tmp_path / "run", "resume", training.run.path) as training:
        training.until(lambda s: s["updates"] >= stopped["updates"] + UPDATES)
        training.stop()
    assert qfleet.load_policy(training.run).evaluate(50, seed=0).mean > 0.8


# Evaluation scores by frames, from results.csv of VIPTankz/BeyondTheRainbowICML (MIT).
PAPERS_BREAKOUT = {1e6: 2.0, 2e6: 5.0, 4e6: 35.3, 10e6: 173.5, 20e6: 478.2, 40e6: 454.2, 200e6: 602}
TINY_BTR = {"impala_width": 1, "hidden": 16, "batch_size": 8, "warmup": 64, "capacity": 1000}


def test_btr(tmp_path):
    """It prints every figure before it judges any. CHECK_SECONDS gives a longer curve."""
    seconds = float(os.environ.get("CHECK_SECONDS", 400 if DEVICE == "cuda" else 45))
    settings = {"device": DEVICE} | (TINY_BTR if DEVICE == "cpu" else {})
    options = ("--preset", "btr", "--time", seconds, "--seed", 1, "--set", "eval_episodes=4")
    options += (f"eval_max_steps={3000 if DEVICE == 'cuda' else 20}",)
    with train(tmp_path, "breakout", *options, *(f"{k}={v}" for k, v in settings.items())) as live:
        status = live.ended(seconds + PATIENCE)
    records, frame_skip = live.run.metrics(), live.run.settings()["frame_skip"]

    print(f"{'frames':>12}{'score':>9}{'paper':>9}   (the paper's are interpolated)")
    curve = [(r["steps"] * frame_skip, r["eval_score"]) for r in records if r["kind"] == "eval"]
    for frames, score in curve:
        print(f"{frames:>12,}{score:>9.1f}{papers_breakout(frames):>9.1f}")
    learning = [r for r in records if r["kind"] == "train" and r["updates"]]
    # The fleet takes a while to find its size, and the last record is from after training.
    first, last = learning[len(learning) // 4], learning[-2]
    fleet = frame_skip * (last["steps"] - first["steps"])
    fleet /= last["wall_seconds"] - first["wall_seconds"]
    print(f"{fleet:,.0f} frames a second with {last['actors']} actors; {status['advice']}")
    alone = btr_rate(10 if DEVICE == "cuda" else 1, **settings)
    print(f"{alone:,.0f} frames a second for the learner alone")

    assert status["restarts"] == 0
    assert curve
    if DEVICE == "cuda":
        assert fleet >= 15_000
        assert alone >= 30_000
        frames, score = curve[-1]
        assert score >= papers_breakout(frames) / 3  # one seed, on a steep curve


def papers_breakout(frames):
    return np.interp(frames, list(PAPERS_BREAKOUT), list(PAPERS_BREAKOUT.values()))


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
