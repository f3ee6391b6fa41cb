"""TensorBoard reads a run's events, and a real Prometheus scrapes a live run."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qfleet
from qfleet.monitoring.event_file import EventFile

MONITORING = Path(__file__).parents[1] / "deploy" / "monitoring"


def curves(folder):
    events = EventAccumulator(str(folder)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in tags}


def test_records_become_curves_against_steps_and_seconds(tmp_path):
    file = EventFile(tmp_path)
    file.write({"kind": "event", "steps": 0, "wall_seconds": 0.1, "message": "Hello."})
    file.write({"steps": 100, "wall_seconds": 2.2, "train_score": 0.0, "loss": None})
    file.write({"steps": 300, "wall_seconds": 3.9, "train_score": -1.5, "loss": 0.25})
    file.write({"steps": 200, "wall_seconds": 5.0, "eval_score": 21.0})
    assert curves(tmp_path) == {
        "score/train": [(100, 0.0), (300, -1.5)],
        "score/eval": [(200, 21.0)],
        "score_by_seconds/train": [(2, 0.0), (4, -1.5)],
        "score_by_seconds/eval": [(5, 21.0)],
        "learning/loss": [(300, 0.25)],
    }


def test_curves_go_on_over_a_resume_and_past_an_event_cut_short(tmp_path):
    run = qfleet.train("CartPole-v1", steps=400, in_process=True, out=tmp_path, progress=False)
    (first,) = tmp_path.glob("events.out.tfevents.*")
    first.write_bytes(first.read_bytes() + b"\x20\0\0")
    qfleet.resume(run, steps=800, progress=False)
    scored = [record for record in run.metrics() if record.get("train_score") is not None]
    assert scored[0]["steps"] < 800 <= scored[-1]["steps"]
    found = curves(tmp_path)
    assert found["score/train"] == [(r["steps"], pytest.approx(r["train_score"])) for r in scored]
    seconds = [position for position, _ in found["score_by_seconds/train"]]
    assert seconds == sorted(seconds) == [round(record["wall_seconds"]) for record in scored]


def test_a_full_disk_is_named(tmp_path):
    file, record = EventFile(tmp_path), {"steps": 1, "wall_seconds": 1.0, "loss": 1.0}
    file.write(record)
    (path,) = tmp_path.iterdir()
    path.unlink()
    path.symlink_to("/dev/full")
    with pytest.raises(qfleet.QfleetError, match=r"Cannot write .*tfevents.*: No space left"):
        file.write(record)


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not on PATH")
def test_every_query_of_the_grafana_dashboard_finds_a_live_run(tmp_path):
    dashboard = json.loads((MONITORING / "grafana/dashboards/qfleet.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(query):
        query = urllib.parse.urlencode({"query": query.replace("$run", ".+")})
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/v1/query?{query}") as answer:
            return json.load(answer)["data"]["result"]

    def value(name):
        (series,) = ask(f"ray_qfleet_{name}")
        return float(series["value"][1])

    run = qfleet.Run(tmp_path / 'é "run" {1}')
    train = ("-m", "qfleet", "train", "CartPole-v1", "--out", run, "--time", "300", "--actors", "1")
    light = ("--warmup", "200", "--samples-per-insert", "200", "--set", "eval_max_steps=5")
    with running(*train, *light) as training:
        until(lambda: run.status()["dashboard_url"], training)
        watch = (MONITORING / "start.py", run, "--no-grafana", "--prometheus-port", str(port))
        with running(*watch) as watching:
            until(lambda: all(ask(query) for query in queries), training, watching)
            names = {series["metric"]["run"] for query in queries for series in ask(query)}
            assert names == {r'\xe9 "run" {1}'}
            roles = {series["metric"]["role"] for series in ask("ray_qfleet_waiting")}
            assert roles == {"actor", "shard", "learner", "evaluator"}
            assert (value("actors"), value("restarts")) == (1, 0)
            assert 200 <= value("replay_size") <= value("steps") <= run.status()["steps"]
            assert 0 < value("updates") <= run.status()["updates"]
            assert value("eval_score") == 5  # no pole falls that soon
            (scraped,) = ask("ray_qfleet_steps")
            with pytest.raises(urllib.error.HTTPError, match="401"):
                urllib.request.urlopen(f"http://{scraped['metric']['instance']}/metrics")
    assert (training.returncode, watching.returncode) == (0, 0)


@contextlib.contextmanager
def running(*arguments):
    env = os.environ | {"RAY_metrics_report_interval_ms": "3000"}  # sooner than every 10 s
    with subprocess.Popen([sys.executable, *arguments], env=env) as process:
        try:
            yield process
        finally:
            process.terminate()


def until(condition, *processes):
    """The run's own time limit ends a wait that would never end."""
    while all(process.poll() is None for process in processes):
        with contextlib.suppress(qfleet.QfleetError, urllib.error.URLError):
            if condition():
                return
        time.sleep(0.5)
    pytest.fail("A process ended before the condition held.")
