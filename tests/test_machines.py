"""Machines that are not like the developer's: their limits, GPUs, folders and file systems."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest
import torch

import qfleet
from live import QFLEET
from probes import plan_for
from qfleet.cli import main
from qfleet.fleet import ray_session, scratch
from qfleet.planning import hardware, summary


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "300000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/job/step", {"job/cpu.max": "500000 100000", "job/step/cpu.max": "max 100000"}, 5),
        (
            "3:cpu,cpuacct:/pod",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        (
            "3:cpu,cpuacct:/a",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "4000", "cpu,cpuacct/a/cpu.cfs_period_us": "1000"},
            4,
        ),
    ],
)
def test_cgroups_limit_the_cores(tmp_path, monkeypatch, own, files, cores):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert hardware.cores() == cores


@pytest.mark.skipif(torch.cuda.is_available(), reason="this GPU works")
@pytest.mark.parametrize("in_process", [True, False])
def test_a_gpu_that_torch_cannot_use_is_passed_over_with_the_reason(monkeypatch, in_process):
    monkeypatch.setattr(hardware, "_GPU_DRIVERS", ["/dev/null"])
    plan = plan_for("pong", in_process=in_process, time="10min")
    assert (plan.config.device, plan.config.preset) == ("cpu", "fast")
    assert f"The learner runs on the CPU, because {hardware.gpu_problem()}." in summary.dry_run(
        plan
    )


def test_a_card_without_kernels_is_named(monkeypatch, train):
    def no_kernel(*size, device):
        raise RuntimeError("CUDA error: no kernel image is available\nand advice on debugging")

    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cuda, "is_built", lambda: True)
        patch.setattr(torch, "ones", no_kernel)
        problem = hardware.gpu_problem()
    assert problem == "torch cannot use the GPU: CUDA error: no kernel image is available"
    monkeypatch.setattr(hardware, "_GPU_DRIVERS", ["/dev/null"])
    monkeypatch.setattr(hardware, "gpu_problem", lambda: problem)
    assert problem in train("CartPole-v1", steps=64, device="auto").status()["events"][0]["message"]
    with pytest.raises(qfleet.QfleetError, match=f"device is cuda, but {problem}"):
        train("CartPole-v1", device="cuda")


def test_a_file_system_without_flock_gets_one_line(tmp_path, monkeypatch, capsys):
    def refuse(file, how):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert main(["train", "CartPole-v1", "--in-process", "--out", str(tmp_path)]) == 1
    assert main(["status", str(tmp_path)]) == 1
    assert capsys.readouterr().err.count("has no flock (Function not implemented)") == 2


def test_windows_is_sent_to_wsl():
    script = (
        "import sys; sys.modules['fcntl'] = None; from qfleet.cli import main\n"
        "sys.platform = 'win32'; sys.exit(main(['train', 'pong']))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert "WSL" in line


@pytest.mark.parametrize("arguments", [("status", "RUN"), ("status", "RUN", "--json"), ("--help",)])
def test_a_closed_pipe_is_met_with_silence(train, arguments):
    run, (reading, writing) = train("CartPole-v1", steps=64), os.pipe()
    os.close(reading)
    command = [*QFLEET, *(run if word == "RUN" else word for word in arguments)]
    assert subprocess.run(command, stdout=writing, stderr=subprocess.PIPE).stderr == b""
    os.close(writing)


def test_ray_client_in_the_environment_gets_the_advice_to_submit_a_job(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:9")
    with pytest.raises(qfleet.QfleetError, match="ray job submit"), ray_session.joined("auto"):
        pass


def test_a_ray_client_session_gets_the_advice_to_submit_a_job(monkeypatch):
    import ray

    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(type(ray.util.client.ray), "is_connected", lambda self: True)
    with pytest.raises(qfleet.QfleetError, match="ray job submit"):
        qfleet.train("CartPole-v1")


def test_the_next_run_clears_what_a_killed_one_left_and_nothing_of_a_live_one(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(scratch, "ROOT", tmp_path)
    script = (
        "import os, pathlib, sys; from qfleet.fleet import scratch\n"
        "scratch.ROOT = pathlib.Path(sys.argv[1])\n"
        "with scratch.scratch('killed') as folder:\n"
        "    (folder / 'auth_token').touch(); os.kill(os.getpid(), 9)"
    )
    with scratch.scratch("live") as live:
        subprocess.run([sys.executable, "-c", script, tmp_path])
        assert len(list(tmp_path.glob("*/auth_token"))) == 1
        with scratch.scratch("live"), scratch.scratch("next") as following:
            assert set(tmp_path.iterdir()) == {live, following}
        assert list(tmp_path.iterdir()) == [live]
    assert not list(tmp_path.iterdir())
