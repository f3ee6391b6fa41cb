import json
import subprocess
import sys

import pytest

from qfleet.cli import main

TRAIN = ["train", "CartPole-v1", "--in-process", "--device", "cpu"]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "pnog"], "Unknown game or environment 'pnog'. Did you mean 'pong'?"),
        (["train", "CartPole-v9"], "Did you mean 'CartPole-v1'?"),
        (["train", "missing.py:make"], "There is no file"),
        (["train", "missing.yaml"], "Cannot read missing.yaml"),
        (["train", "no_such_module:make"], "Cannot import 'no_such_module'"),
        (["train", "pong", "--stesp", "5"], "Unknown option --stesp. Did you mean '--steps'?"),
        (["train", "pong", "--steps", "-5"], "steps cannot be '-5'"),
        (["train", "pong", "--set", "lr"], "--set takes KEY=VALUE"),
        (["train", "pong", "--set", "progress=1"], "Unknown setting 'progress'"),
        (["train", "pong", "--gamma", "1", "--set", "gamma=0"], "gamma is set twice"),
        (["train", "pong", "--in-process", "--address", "auto"], "address has no effect"),
        (["train", "pong", "--address", "127.0.0.1"], "No Ray cluster answers"),
        *(
            ([command, "nowhere"], "holds no run")
            for command in ("status", "stop", "eval", "resume")
        ),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(
    tmp_path, monkeypatch, capsys, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_train_then_status_eval_and_stop(tmp_path, capsys):
    run = str(tmp_path / "a run [bold]")
    assert main([*TRAIN, "--steps", "2k", "--out", run]) == 0
    printed = capsys.readouterr().out
    assert "with the vector preset" in printed
    assert run in printed
    assert "\x1b" not in printed

    before = snapshot(tmp_path)
    assert main([*TRAIN, "--out", run]) == 1
    assert "already holds a run" in capsys.readouterr().err
    assert main(["scale", run, "--actors", "2"]) == 1
    assert main(["eval", run, "--checkpoint", "7"]) == 1
    assert "Kept: " in capsys.readouterr().err
    assert main(["stop", run]) == 0
    assert snapshot(tmp_path) == before

    def output(*arguments):
        capsys.readouterr()
        assert main(arguments) == 0
        return json.loads(capsys.readouterr().out)

    status = output("status", run, "--json", "--watch")
    assert (status["state"], status["steps"], status["inserts"]) == ("finished", 2000, 2000)
    assert status["eval_score"] > 0
    assert {role["role"] for role in status["roles"]} == {"actor", "shard", "learner", "evaluator"}
    evaluate = ("eval", run, "--json", "--episodes", "13", "--epsilon", "0.5", "--seed")
    first = output(*evaluate, "1")
    assert first["mean"] == pytest.approx(sum(first["scores"]) / 13)
    assert first == output(*evaluate, "1") != output(*evaluate, "2")


def test_a_dry_run_prints_the_plan_and_starts_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "pong", "--actors", "3", "--shards", "2", "--dry-run"]) == 0
    plan = capsys.readouterr().out
    assert "1 learner, 2 shards, 3 actors" in plan
    assert all(f"\n{row} " in plan for row in ("cores", "memory", "disk", "bandwidth"))
    assert not list(tmp_path.iterdir())


def test_help_and_status_import_nothing_heavy():
    script = (
        "import sys; from qfleet.cli import main; main(['status', '.'])\n"
        "try: main(['train', '--help'])\n"
        "except SystemExit: print(sorted({'torch', 'ray', 'numpy'} & set(sys.modules)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "--until-score" in printed
    assert printed.endswith("[]\n")


def test_a_run_folder_outlives_a_ray_jobs_working_folder(tmp_path, monkeypatch):
    (working := tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1").mkdir(
        parents=True
    )
    monkeypatch.chdir(working)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main([*TRAIN, "--steps", "64", "--out", "runs/a"]) == 0
    assert main(["status", "runs/a"]) == 0
    assert (tmp_path / "runs/a/config.yaml").exists()


def test_eval_can_be_told_where_the_environment_has_moved(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.py").write_text("from probes import Constant as make")
    assert main(["train", "old.py:make", *TRAIN[2:], "--steps", "64", "--out", "run"]) == 0
    (tmp_path / "old.py").rename(tmp_path / "new.py")
    assert main(["eval", "run"]) == 1
    assert main(["eval", "run", "--env", "new.py:make"]) == 0
    assert "Mean score 5 over 10 episodes" in capsys.readouterr().out
