"""A run's score is that of its final weights, or says that it is not."""

import signal

import pytest

import qfleet
from qfleet import status_view
from qfleet.coordination import coordinator

SMALL = {"hidden": (8,), "warmup": 200, "eval_share": 1}


def evaluations(run):
    return [record for record in run.metrics() if record["kind"] == "eval"]


@pytest.mark.parametrize("budget", [{"steps": 3000}, {"episodes": 100}, {"time": 3}])
def test_the_final_evaluation_is_waited_for(train, monkeypatch, budget):
    for limit in ("_PATIENCE_SECONDS", "_EVALUATION_AFTER_A_STOP_SECONDS"):
        monkeypatch.setattr(coordinator, limit, 0.1)  # far less than it takes
    run = train("CartPole-v1", eval_episodes=300, **SMALL | budget)
    status, last = run.status(), evaluations(run)[-1]
    assert last["updates"] == status["updates"] == qfleet.load_policy(run).updates
    assert (status["eval_score"], status["eval_is_final"]) == (last["eval_score"], True)
    assert "final weights" not in "".join(status_view.summary(status))


@pytest.mark.parametrize("how", ["ctrl-c", "stop"])
def test_only_ctrl_c_skips_it_and_the_older_score_then_says_so(train, tmp_path, how):
    def end_it(record):
        if record["kind"] == "eval" and not evaluations(qfleet.Run(tmp_path / "a"))[1:]:
            if how == "stop":
                (tmp_path / "a" / "stop.request").write_text("{}")
            else:
                signal.raise_signal(signal.SIGINT)

    run = train("CartPole-v1", out=tmp_path / "a", callback=end_it, **SMALL)
    status = run.status()
    assert (status["state"], status["eval_is_final"]) == ("stopped", how == "stop")
    older = f"not of the final weights, but of those at step {evaluations(run)[-1]['steps']:,}"
    assert (older in status_view.summary(status)[1]) == (how == "ctrl-c")
    assert (older in status_view.one_line(status)) == (how == "ctrl-c")


def test_a_kill_after_the_last_checkpoint_leaves_the_run_stopped(train):
    run = train("CartPole-v1", steps=400)
    ending = {"state": "stopped", "reason": "Stopped on request."}
    run.write_status(run.status() | {"state": "running", "ending": ending})
    assert run.status().items() >= ending.items()
