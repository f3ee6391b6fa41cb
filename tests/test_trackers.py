"""Runs in W&B's offline mode and in a local MLflow store, and trackers that are down."""

import json
import shutil
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import qfleet
from qfleet.monitoring import trackers, trackers_clients, trackers_sender
from qfleet.run import Run
from qfleet_core.errors import QfleetError

STORED = Path(__file__).parent / "fixtures" / "format-1" / "cartpole"


@pytest.fixture(autouse=True)
def nothing_leaves_this_machine(tmp_path, monkeypatch):
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": tmp_path / "home" for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",  # SQLite takes seconds to set up
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    }.items():
        monkeypatch.setenv(name, str(value))
    for name in ("WANDB_DIR", "WANDB_PROJECT", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)


def in_mlflow():
    """The one run in the store, and a function that gives a metric's (step, value) pairs."""
    from mlflow import MlflowClient

    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("qfleet").experiment_id])
    return run, lambda key: [
        (m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)
    ]


def in_wandb(run, kind):
    """The records of one kind in the offline logs, whose blocks hold chunks as LevelDB's do."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(run.path.glob("trackers/wandb/offline-run-*/*.wandb")):
        data, at, whole = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            size, part = struct.unpack_from("<4xHB", data, at)
            whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 2**15 if -at % 2**15 < 7 else 0
            if part in (1, 4):  # the only chunk, or the last
                record, whole = Record.FromString(whole), b""
                if record.HasField(kind):
                    yield getattr(record, kind)


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def series(records, key):
    return [(record["steps"], record[key]) for record in records if record.get(key) is not None]


def events(run):
    return [record["message"] for record in run.metrics() if record["kind"] == "event"]


def stored_run(folder, *records):
    run = Run(shutil.copytree(STORED, folder / "run"))
    lines = [json.dumps({"kind": "train", "wall_seconds": 1.0} | record) for record in records]
    (run.path / "metrics.jsonl").write_text("".join(f"{line}\n" for line in lines))
    return run


def test_a_run_of_a_sweep_goes_on_in_both_trackers_after_a_resume(tmp_path, train, monkeypatch):
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 120)  # on a busy machine
    (tmp_path / "sweep.json").write_text("{}")
    settings = {"env_args": {"sutton_barto_reward": False}, "eval_share": 0.1, "eval_episodes": 1}
    run = train("CartPole-v1", steps=300, trackers="wandb,mlflow", **settings)
    qfleet.resume(run, steps=600, progress=False)
    assert [event.partition(":")[0] for event in sorted(events(run))] == [
        *["Sending to mlflow"] * 2,
        *["Sending to wandb"] * 2,
    ]

    its, history = in_mlflow()
    assert (its.info.run_name, its.info.status) == (run.path.name, "FINISHED")
    assert its.data.params["env_args.sutton_barto_reward"] == "False"
    assert (its.data.params["steps"], its.data.tags["resumed.steps"]) == ("300", "600")
    assert its.data.tags["group"] == tmp_path.name

    sessions = {(r.run_id, r.run_group, r.project) for r in in_wandb(run, "run")}
    assert sessions == {(run.about()["id"], tmp_path.name, "qfleet")}
    configs = [as_dict(config.update) for config in in_wandb(run, "config")]
    assert [config["steps"] for config in configs if "steps" in config] == [300, 600]
    rows = [as_dict(row.item) for row in in_wandb(run, "history")]
    for key in ("loss", "train_score", "eval_score"):
        assert history(key) == series(rows, key) == series(run.metrics(), key)
        assert history(key)[-1][0] >= 600


def test_any_name_from_info_reaches_mlflow(tmp_path):
    names = ["cost", "cost/sum", "../up", "a?", "a!", "é" * 300, "", "."]
    info = {name: float(i) for i, name in enumerate(names)}
    records = [{"steps": 5, "info": info | {"nan": float("nan")}}, {"loss": 1}]
    run = stored_run(
        tmp_path, *records, {"kind": "eval", "steps": 3, "updates": 1, "info": {"cost": 9}}
    )
    ended = threading.Event()
    ended.set()
    assert trackers_sender.Sender("mlflow", run, print).follow(ended)
    its, history = in_mlflow()
    values = [value for key, value in its.data.metrics.items() if key.startswith("train_info/")]
    assert sorted(values) == list(info.values())
    assert history("train_info/cost.sum") == [(5, 1)]
    assert history("eval_info/cost") == [(3, 9)]
    assert "updates" not in its.data.metrics
    assert "group" not in its.data.tags


def test_a_tracker_that_comes_back_gets_each_record_once(tmp_path, monkeypatch):
    run = stored_run(tmp_path, *({"steps": i, "loss": i} for i in range(250)))
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "train", "wall_seconds": 2, "steps": 250, "lo')
    send, calls, said, ended = trackers_clients.Mlflow.send, [], [], threading.Event()

    def fail_twice(client, points):
        calls.append(points)
        if len(calls) in (2, 3):
            raise ConnectionError("No\nroute.")
        send(client, points)

    def say(line):
        said.append(line)
        if "is back" in line:
            with (run.path / "metrics.jsonl").open("a") as file:
                file.write('ss": 250}\n')
            ended.set()

    monkeypatch.setattr(trackers_clients.Mlflow, "send", fail_twice)
    monkeypatch.setattr(trackers_sender, "_PAUSE_SECONDS", 0)
    assert trackers_sender.Sender("mlflow", run, say).follow(ended)
    assert said[1:] == [
        "Cannot send to mlflow for now: No route.",
        "mlflow is back, and has what it had missed.",
    ]
    assert in_mlflow()[1]("loss") == [(i, i) for i in range(251)]


def test_a_server_that_never_answers_does_not_hold_a_run_up(tmp_path, train, monkeypatch):
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 0.1)
    connections, senders = [], []
    with socket.create_server(("127.0.0.1", 0)) as server, monkeypatch.context() as down:
        server.settimeout(120)
        down.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.getsockname()[1]}")

        def wait_until_it_hangs(record):
            if not connections:
                connections.append(server.accept()[0])
                senders.extend(p for p in psutil.Process().children() if "mlflow" in p.cmdline())

        run = train("CartPole-v1", steps=300, trackers="mlflow", callback=wait_until_it_hangs)
        connections[0].close()
    assert run.status()["state"] == "finished"
    assert [sender.is_running() for sender in senders] == [False]
    (advice,) = events(run)
    command = advice.partition("To send the rest: python ")[2]
    subprocess.run([sys.executable, *command.split()], check=True)
    assert in_mlflow()[1]("loss") == series(run.metrics(), "loss") != []


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_package_is_refused_before_anything_is_written(
    tmp_path, train, monkeypatch, name
):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(
        QfleetError, match=rf"^The tracker {name} .* pip install 'qfleet\[{name}]'$"
    ):
        train("CartPole-v1", steps=300, trackers=name)
    assert not list(tmp_path.iterdir())
