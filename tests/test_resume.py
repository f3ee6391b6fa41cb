"""Checkpoints, and going on from them."""

import resource
import shutil
import signal
import socket

import numpy as np
import pytest

import qfleet
from probes import Numbered, decode, plan_for
from qfleet.checkpoints import Checkpoints
from qfleet.cli import main
from qfleet.coordination.driver import Driver
from qfleet_core.settings import config_file
from qfleet_learner.checkpoint import Checkpoint
from qfleet_replay.journal import read_chunk

SMALL = {"hidden": (8,), "warmup": 200, "epsilon_steps": 4000, "epsilon_final": 0}


def resume(run, **settings):
    return qfleet.resume(run, progress=False, **settings).status()


def latest(run):
    return Checkpoints(run).latest(print)


def test_everything_goes_on_with_other_actors_and_shards(train):
    run = train("CartPole-v1", steps=1000, target_every=10_000, **SMALL)
    first = latest(run)
    for steps, placement in (
        (2200, {"actors": 3, "shards": 2}),
        (3000, {"actors": 2, "shards": 1}),
    ):
        status, now = resume(run, steps=steps, **placement), latest(run)
        assert status["steps"] == status["inserts"] == status["replay_size"] == steps
        assert status["samples"] == pytest.approx(16 * (steps - 200), abs=128)
        assert status["epsilon"] == pytest.approx(1 - steps / 4000, abs=0.01)
        assert status["actors"] == placement["actors"]
        assert now.arrays["optimizer.steps.head.weight"] == status["updates"]
        for kept in ("target.head.weight", "online.input.centre", "probe"):
            np.testing.assert_array_equal(now.arrays[kept], first.arrays[kept])
    logged = [record["steps"] for record in run.metrics()]
    assert logged == sorted(logged)


def test_a_resumed_run_does_not_replay_its_seeds(train):
    run, spec = train(Numbered, steps=400, actors=1, **SMALL), plan_for(Numbered).spec
    resume(run, steps=1040, actors=8)
    resume(run, steps=1280, actors=3)
    messages = [m for path in run.path.glob("replay/*/*.segments") for m in read_chunk(path, spec)]
    observations = np.concatenate([decode(message.segment, spec)[0] for message in messages])
    assert len(np.unique(observations, axis=0)) == 1280
    assert len(np.unique(observations[:, 0])) == 8 * (1 + 8 + 3)


def test_the_average_is_the_saved_policy_and_can_start_at_a_resume(train):
    run = train("CartPole-v1", steps=2_000)
    resume(run, steps=4_000, average_updates=50)
    checkpoint = latest(run)
    played = qfleet.load_policy(run).network.state_dict()
    for name, tensor in played.items():
        np.testing.assert_array_equal(tensor, checkpoint.arrays[f"average.{name}"])
    np.testing.assert_array_equal(played["input.centre"], checkpoint.arrays["online.input.centre"])
    online = checkpoint.arrays["online.head.weight"]
    assert 0 < np.linalg.norm(played["head.weight"].numpy() - online) < 0.2 * np.linalg.norm(online)


def test_the_average_is_evaluated_and_changes_nothing_in_training(train):
    plain, run = (
        train("CartPole-v1", steps=2_000, eval_every=5_000, average_updates=span)
        for span in (None, 50)
    )
    for name, array in latest(plain).arrays.items():
        np.testing.assert_array_equal(latest(run).arrays[name], array)
    evaluated = Checkpoints(run).pick("best", print).weights().arrays["head.weight"]
    np.testing.assert_array_equal(evaluated, latest(run).arrays["average.head.weight"])


def test_a_lost_replay_is_warmed_up_again(train):
    run = train("CartPole-v1", steps=1000, **SMALL)
    shutil.rmtree(run.path / "replay")
    status = resume(run, steps=2000)
    assert (status["inserts"], status["replay_size"]) == (2000, 1000)
    assert status["samples"] == pytest.approx(16 * 1800, abs=128)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "already has 400 steps"),
        ({"steps": 300}, "total"),
        ({"gamma": 0.5}, "cannot change"),
        ({"env": "Acrobot-v1", "steps": 800}, "environment has changed"),
    ],
)
def test_a_resume_that_makes_no_sense_is_refused(train, settings, message):
    run = train("CartPole-v1", steps=400, **SMALL)
    with pytest.raises(qfleet.QfleetError, match=message):
        resume(run, **settings)
    assert run.status()["state"] == "finished"


@pytest.mark.parametrize("budget", [{"steps": 10}, {"steps": 400}, {"episodes": 2}])
def test_a_budget_that_a_stopped_run_has_spent_is_refused_and_changes_nothing(train, budget):
    run = train("CartPole-v1", steps=400, **SMALL)
    run.write_status(run.status() | {"state": "stopped"})
    before = {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}
    with pytest.raises(qfleet.QfleetError, match="already has"):
        resume(run, **budget)
    assert before == {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_no_figure_dips_at_a_resume(train):
    run = train("CartPole-v1", steps=3000, **SMALL)
    before, known = run.status(), len(run.metrics())
    resume(run, steps=3008)  # too few for an episode to end
    for record in (*run.metrics()[known:], run.status()):
        assert record["train_score"] == before["train_score"]
        assert record["replay_size"] >= 3000
    resume(run, steps=3200)
    scores = [score for record in run.metrics() for score in record["scores"]]
    assert 0 < run.status()["episodes"] - before["episodes"] < 20
    assert run.status()["train_score"] == pytest.approx(np.mean(scores[-20:]))


@pytest.mark.parametrize("options", [["--set", "address=null"], ["--in-process"], []])
def test_a_clusters_run_goes_on_on_a_laptop(train, monkeypatch, options):
    run, plans = train("CartPole-v1", steps=400, **SMALL), []
    with socket.create_server(("127.0.0.1", 0)) as gone:
        address = f"127.0.0.1:{gone.getsockname()[1]}"
    placement = {"address": address, "actors": 200, "device": "cuda", "in_process": False}
    (run.path / "config.yaml").write_text(config_file.dump(run.settings() | placement))
    monkeypatch.setattr(Driver, "drive", lambda driver, past: plans.append(driver.plan))
    assert main(["resume", str(run.path), "--steps", "800", "--address", address]) == 1
    assert main(["resume", str(run.path), "--steps", "800", *options]) == 0
    (plan,) = plans
    assert (plan.hardware.cluster, plan.actors, plan.config.address) == (False, 1, None)


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(train):
    run = train("CartPole-v1", steps=2000, checkpoint_every=1e-6, eval_share=1, **SMALL)
    checkpoints = Checkpoints(run)
    _, before, last = checkpoints.periodic()
    assert checkpoints.best_score() == max(r.get("eval_score", 0) for r in run.metrics())
    checkpoints.path(last).write_bytes(checkpoints.path(last).read_bytes()[:-9])
    (checkpoints.path(last).parent / ".9999.safetensors.partial").write_bytes(b"a kill in mid-save")
    with pytest.warns(UserWarning, match=f"{last}.safetensors is damaged"):
        assert qfleet.load_policy(run).updates == before
    status = resume(run, steps=2400)
    assert f"{last}.safetensors is damaged" in status["events"][0]["message"]
    assert status["samples"] == pytest.approx(16 * 2200, abs=128)


def test_a_fuzzed_checkpoint_gives_a_clean_error_or_the_same_contents(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "c.safetensors"
    arrays = {"online.w": rng.random((3, 2), np.float32).T, "steps": np.array(3.0, np.float32)}
    Checkpoint(arrays, {"updates": 12}).write(path)
    intact, refused = path.read_bytes(), 0
    for _ in range(1500):
        data, at = bytearray(intact), rng.integers(len(intact))
        data[at : at + rng.choice([0, 1, 1, 1, 500])] = rng.bytes(rng.choice([0, 1, 1, 1]))
        path.write_bytes(data)
        try:
            checkpoint = Checkpoint.read(path)
        except qfleet.QfleetError:
            refused += 1
        else:
            np.testing.assert_equal((checkpoint.arrays, checkpoint.updates), (arrays, 12))
    assert refused > 1200


def test_a_full_disk_is_named_and_spoils_nothing(train):
    run = train("CartPole-v1", steps=1000, **SMALL | {"hidden": (256, 256)})
    before, limits = latest(run), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN  # so the write fails, not the process
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(qfleet.QfleetError, match=r"Cannot write .*safetensors: File too large"):
            resume(run, steps=1200)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list((run.path / "checkpoints").iterdir()) == [Checkpoints(run).path(before.updates)]
    assert resume(run, steps=1400)["replay_size"] == 1400
