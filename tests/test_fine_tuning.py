"""Going on from stored weights: a new run with `from_run`, and a resume with other settings."""

import shutil

import numpy as np
import pytest
import torch

import qfleet
from own_envs import STEPS, Quiz, floats
from probes import plan_for
from qfleet import cli
from qfleet.checkpoints import Checkpoints

QUICK = {"steps": 1200, "gamma": 0.5, "hidden": 32, "lr": 5e-3}


def paying(prize=1.0, inputs=3):
    return Quiz(floats(inputs), lambda quiz: np.eye(inputs)[quiz.door], lambda hit: prize * hit)


def files(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file()}


def test_a_new_run_plays_well_from_its_first_step_and_leaves_its_source_alone(train):
    source = train(paying, **QUICK)
    before, policy = files(source), qfleet.load_policy(source)
    run = train(paying, from_run=source, steps=800, eval_every=200)
    assert files(source) == before
    first = Checkpoints(run).pick(0, print).weights().arrays
    np.testing.assert_equal(first, policy.network.weights(0).arrays)
    records = run.metrics()
    assert min(r["eval_score"] for r in records if r["kind"] == "eval") == STEPS
    assert min(r["train_score"] or np.inf for r in records if r["kind"] == "train") > 0.8 * STEPS
    assert (run.settings()["hidden"], run.settings()["gamma"]) == ([32], 0.5)
    shutil.rmtree(source)
    assert qfleet.resume(run, steps=900, progress=False).status()["steps"] >= 900


def test_a_sweep_fine_tunes_each_seed(train, tmp_path):
    source = train(paying, **QUICK)
    options = {"from_run": str(source.path), "steps": 100, "device": "cpu", "progress": False}
    runs = qfleet.sweep(paying, seeds=2, parallel=1, out=tmp_path / "sweep", **options)
    assert [run.status()["eval_score"] for run in runs] == [STEPS, STEPS]
    assert all(run.settings()["anchor"] for run in runs)


def test_the_anchor_holds_the_old_policy_where_it_is_as_good_as_any(train):
    source = train(paying, **QUICK)

    def gap(**settings):
        run = train(lambda: Quiz(pay=lambda hit: 1.5), from_run=source, steps=1200, **settings)
        q_values = qfleet.load_policy(run).q_values([1, 0, 0])
        return q_values[0] - q_values[1:].max()

    assert gap() > max(0.2, 2 * gap(anchor=0))


def test_a_changed_task_gets_no_anchor(train):
    source = train(paying, **QUICK | {"steps": 200})
    config = plan_for(paying, from_run=source, env_args={"prize": 2.0}).config
    assert (config.anchor, config.advantage_learning) == (0, 0.9)


def test_weights_that_do_not_fit_are_refused_with_nothing_written(train, tmp_path):
    source = train(paying, **QUICK | {"steps": 200})
    for settings, reason in (
        ({"hidden": 8}, r"hidden cannot be \(8,\): the weights to start from have \(32,\)"),
        ({"env_args": {"inputs": 4}}, "the network does not fit"),
        ({"from_run": tmp_path / "nowhere"}, "holds no run"),
    ):
        with pytest.raises(qfleet.QfleetError, match=reason):
            train(paying, **{"from_run": source} | settings)
    assert list(tmp_path.iterdir()) == [source.path]


@pytest.mark.parametrize("ratio", [2, 16])
def test_a_resume_takes_new_settings_from_there_on_and_names_them(train, ratio):
    run = train(paying, samples_per_insert=8, batch_size=32, **QUICK)
    before = run.status()
    changes = ["lr=1e-4", f"samples_per_insert={ratio}", "batch_size=64", "env_args.prize=3"]
    assert cli.main(["resume", str(run.path), "--steps", "1520", "--set", *changes]) == 0
    status = qfleet.resume(run, steps=1840, progress=False).status()
    assert status["updates"] - before["updates"] == 640 * ratio // 64
    assert status["samples"] - before["samples"] == 640 * ratio
    assert status["samples_per_insert"] == ratio
    messages = [event["message"] for event in status["events"]]
    assert len(messages) == 4
    assert "lr changes from 0.005 to 0.0001." in messages
    assert run.settings()["lr"] == 1e-4


@pytest.mark.parametrize("change", [{"hidden": 8}, {"optimizer": "sgd"}, {"target": "off"}])
def test_a_resume_refuses_what_does_not_fit(train, change):
    run = train(paying, **QUICK | {"steps": 200})
    before = files(run)
    with pytest.raises(qfleet.QfleetError, match=f"{next(iter(change))} cannot change from"):
        qfleet.resume(run, steps=400, **change)
    assert files(run) == before


def test_an_agent_is_tested_on_a_changed_environment(train, capsys):
    run = train(paying, env_args={"inputs": 4}, **QUICK)
    assert cli.main(["eval", str(run.path), "--set", "env_args.prize=3"]) == 0
    assert f"Mean score {3 * STEPS} " in capsys.readouterr().out
    for change, reason in (("env_args.inputs=5", "does not fit"), ("lr=1", "not lr")):
        assert cli.main(["eval", str(run.path), "--set", change]) == 1
        assert reason in capsys.readouterr().err


def test_an_evaluation_follows_a_changed_time_limit(train):
    policy = qfleet.load_policy(train("MountainCar-v0", steps=100))
    assert policy.evaluate(1, env_args={"max_episode_steps": 250}).scores == [-250]


def test_runs_are_evaluated_at_the_same_steps_however_slow_that_is(train):
    settings = {"steps": 1024, "eval_every": 256, "eval_episodes": 2}
    run = train("MountainCar-v0", **settings)
    evaluations = [record for record in run.metrics() if record["kind"] == "eval"]
    assert [record["steps"] for record in evaluations] == [256, 512, 768, 1024]
    assert evaluations[1]["updates"] < evaluations[2]["updates"] < evaluations[3]["updates"]
    assert run.status()["eval_is_final"]


def torso(shape, width):
    return torch.nn.Linear(shape[0], width)


def pull(batch, online, target, *, aim):
    error = qfleet.td.take(online(batch.s_tm1), batch.a_tm1) - aim
    return error**2, error.abs()


def test_own_parts_take_arguments_that_the_run_records(train):
    parts = {"network": torso, "network_args": {"width": 7}, "loss": pull, "loss_args": {"aim": 4}}
    run = train(paying, steps=1200, lr=0.03, **parts)
    policy = qfleet.load_policy(run)
    assert policy.network.head.in_features == 7
    np.testing.assert_allclose(policy.q_values([1, 0, 0]), 4, atol=0.3)
    assert run.settings()["loss_args"] == {"aim": 4}
    with pytest.raises(qfleet.QfleetError, match=r"loss_args do not fit the loss.*'goal'"):
        train(paying, loss=pull, loss_args={"goal": 4})
    with pytest.raises(qfleet.QfleetError, match="network_args has no effect"):
        train(paying, network_args={"width": 7})
