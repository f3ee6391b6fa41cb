"""Installed outside the checkout. The libraries come from this environment, to stay offline."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

import qfleet
from live import TESTS

PIP = (sys.executable, "-m", "pip", "-q")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


@pytest.mark.parametrize(("source", "options"), [("wheel", ()), ("git", ("--in-process",))])
def test_an_installed_qfleet_trains(tmp_path, source, options):
    project, environment = tmp_path / "project", tmp_path / "env"
    shutil.copytree(
        TESTS.parent, project, ignore=shutil.ignore_patterns(".*", "runs", "__pycache__")
    )
    if source == "git":
        git = (
            "git",
            "-C",
            project,
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
        )
        for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "test")):
            subprocess.run([*git, *command], check=True)
        requirement = f"git+file://{project}"
    else:
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, project], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(environment)
    python = environment / "bin" / "python"
    # A path in a .pth file is not searched for more of them, so the checkout stays out of sight.
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([python, *PIP[1:], "install", *OFFLINE, "-I", requirement], check=True)
    shutil.rmtree(project)
    (tmp_path / "learner.py").write_text("raise SystemExit('a file of the user was imported')")

    where = subprocess.check_output(
        [python, "-c", "import qfleet_learner as m; print(m)"], cwd=tmp_path
    )
    assert str(packages) in where.decode()
    train = ("train", "CartPole-v1", "--steps", "1000", "--out", "run", "--set", "eval_share=0")
    subprocess.run([environment / "bin" / "qfleet", *train, *options], cwd=tmp_path, check=True)
    assert qfleet.Run(tmp_path / "run").status()["updates"] == 100
