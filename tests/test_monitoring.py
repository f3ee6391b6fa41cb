"""TensorBoard reads a run's events, and a real Prometheus scrapes a live run."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import grpc
import pytest
import tensorboard_data_server
from tensorboard.context import RequestContext
from tensorboard.data import grpc_provider

import qfleet
from qfleet.monitoring.event_file import EventFile

MONITORING = Path(__file__).parents[1] / "deploy" / "monitoring"


def curves(folder):
    """What TensorBoard's own data server has to show, once it has read the folder."""
    with tempfile.TemporaryDirectory() as scratch:
        port = Path(scratch, "port")
        command = [tensorboard_data_server.server_binary(), "--logdir", folder, "--reload", "once"]
        command += ["--host", "127.0.0.1", "--port", "0", "--port-file", port]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*command, "--die-after-stdin", "--verbose"], **pipes) as server:
            assert any("Finished load cycle" in line for line in server.stderr)
            until(lambda: port.exists() and port.read_text().endswith("\n"), server)
            address = f"127.0.0.1:{port.read_text().strip()}"
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))
                (tags,) = provider.read_scalars(
                    RequestContext(), experiment_id="", plugin_name="scalars", downsample=1000
                ).values()
            server.kill()
    return {tag: [(point.step, point.value) for point in points] for tag, points in tags.items()}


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


def test_no_point_is_lost_to_an_evaluation_a_stall_or_a_kill(tmp_path, monkeypatch):
    before_kill = [
        {"kind": "train", "steps": 100, "wall_seconds": 1.0, "updates": 10},
        {"kind": "train", "steps": 200, "wall_seconds": 2.0, "updates": 20},
        {"kind": "eval", "steps": 90, "wall_seconds": 2.1, "updates": 9, "eval_score": 1},
        {"kind": "eval", "steps": 90, "wall_seconds": 2.2, "updates": 9, "eval_score": 2},
        {"kind": "train", "steps": 200, "wall_seconds": 3.0, "updates": 25},
    ]
    after_kill = [
        {"kind": "train", "steps": 180, "wall_seconds": 2.8, "updates": 15},
        {"kind": "train", "steps": 300, "wall_seconds": 3.8, "updates": 30},
    ]
    for clock, records in ((1.9e9, before_kill), (1.8e9, after_kill)):  # the second is behind
        monkeypatch.setattr(time, "time", lambda clock=clock: clock)
        file = EventFile(tmp_path)
        for record in records:
            file.write(record)
    assert curves(tmp_path) == {
        "learning/updates": [(100, 10), (200, 20), (201, 25), (202, 15), (300, 30)],
        "score/eval": [(90, 1), (91, 2)],
        "score_by_seconds/eval": [(2, 1), (3, 2)],
    }


def test_many_scores_a_second_do_not_stretch_the_time_axis(tmp_path):
    file = EventFile(tmp_path)
    for i in range(101):
        file.write({"kind": "eval", "steps": i, "wall_seconds": i / 10, "eval_score": i})
    found = curves(tmp_path)
    assert len(found["score/eval"]) == 101
    assert found["score_by_seconds/eval"][-1] == (12, 100)


def test_curves_go_on_over_a_resume_and_past_an_event_cut_short(tmp_path):
    run = qfleet.train("CartPole-v1", steps=400, in_process=True, out=tmp_path, progress=False)
    (first,) = tmp_path.glob("events.out.tfevents.*")
    first.write_bytes(first.read_bytes() + b"\x20\0\0")
    qfleet.resume(run, steps=800, progress=False)
    found = curves(tmp_path)
    for tag, kind, key in (
        ("score/train", "train", "train_score"),
        ("score/eval", "eval", "eval_score"),
        ("learning/updates", "train", "updates"),
    ):
        records = [r for r in run.metrics() if r["kind"] == kind and r[key] is not None]
        assert records[0]["steps"] < 800 <= records[-1]["steps"]
        steps, values = zip(*found[tag], strict=True)
        assert values == pytest.approx([record[key] for record in records])
        assert steps == pytest.approx([record["steps"] for record in records], abs=len(records))
    end = run.metrics()[-1]
    assert found["score_by_seconds/train"][-1][0] == pytest.approx(end["wall_seconds"], abs=2.5)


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
