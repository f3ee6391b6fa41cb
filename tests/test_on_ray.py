"""The real command on its private Ray."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

import qfleet
from hosts import SUBNET, Network, needs_hosts
from live import QFLEET, TESTS, Live, role_in, wait_for
from qfleet.checkpoints import Checkpoints

ENDLESS = ("--steps", "1e9", "--device", "cpu", "--set", "dashboard=false", "eval_share=0")


def assert_ratio(status, ratio, warmup):
    assert status["samples"] == pytest.approx(ratio * (status["inserts"] - warmup), rel=0.05)


@needs_hosts
def test_a_run_has_its_roles_on_ray_keeps_to_itself_and_stops_on_ctrl_c(tmp_path):
    (home := tmp_path / "home").mkdir()
    (temporary := tmp_path / ("too-long-for-a-socket-" * 3)).mkdir()
    out, env = tmp_path / "run", {"HOME": str(home), "TMPDIR": str(temporary)}
    train = (
        "train",
        "pong",
        "--preset",
        "nature",
        "--warmup",
        "500",
        "--actors",
        "2",
        "--shards",
        "2",
    )
    with Network() as network:
        host = network.add_host()
        with Live(out, *train, "--out", out, prefix=host.prefix, env=env) as live:
            status = live.until(lambda s: s["updates"] > 5 and all(r["pid"] for r in s["roles"]))
            roles = {role["name"]: psutil.Process(role["pid"]) for role in status["roles"]}
            assert len({process.pid for process in roles.values()}) == 6  # five, and the evaluator
            for name, process in roles.items():
                assert process.cmdline()[0].startswith(f"ray::{name.partition('-')[0].title()}")
                assert process.parent().name() == "raylet"
            assert status["dashboard_url"].startswith("http://127.0.0.1:")
            listening = [line.split()[4] for line in host.shell("ss -Hltun").splitlines()]
            assert len(listening) > 6
            assert all("127.0.0.1" in address or "[::1]" in address for address in listening)
            sockets = [word for word in host.shell("ss -Hlx").split() if "/qfleet-" in word]
            assert [os.stat(os.path.dirname(s)).st_mode & 0o777 for s in sockets] == [0o700] * 3  # noqa: PTH116, PTH120

            os.killpg(live.process.pid, signal.SIGINT)  # as a terminal sends it
            assert live.ended() == 0
        assert network.packets_from(host) == 0
        host.shell(f"bash -c 'echo > /dev/udp/{SUBNET}.254/9'")  # the count does see a packet
        assert network.packets_from(host) > 0
    status = live.run.status()
    assert status["state"] == "stopped"
    assert status["steps"] == status["inserts"] == status["replay_size"]
    assert qfleet.load_policy(out).updates == status["updates"]
    assert not list(home.iterdir())


def test_roles_come_back_the_fleet_scales_and_a_killed_run_resumes(tmp_path):
    out = tmp_path / "run"
    settings = (
        "exploration=ladder",
        "checkpoint_every=2",
        "hidden=16",
        "warmup=500",
        "batch_size=256",
    )
    train = ("train", "CartPole-v1", "--shards", "2", "--actors", "1", "--samples-per-insert", "8")
    with Live(out, *train, "--out", out, *ENDLESS, *settings) as live:
        live.until(lambda s: s["updates"] > 500 and Checkpoints(live.run).periodic())
        for name in ("actor-0", "shard-1", "learner"):
            before = live.run.status()
            os.kill(role_in(before, name)["pid"], signal.SIGKILL)
            live.until(
                lambda s, name=name: role_in(s, name)["restarts"] and role_in(s, name)["rate"]
            )
            status = live.until_it_learns_on()
            assert status["replay_size"] > before["replay_size"]
            assert any(f"Restarting {name}" in event["message"] for event in status["events"])
        assert status["restarts"] == 3

        for count in (3, 2):
            live.run.scale(count)

            def dealt(status, count=count):
                epsilons = [role["epsilon"] for role in status["roles"] if role["role"] == "actor"]
                first = sum(0.4 ** (1 + 7 * i * count / (8 * count - 1)) for i in range(8)) / 8
                distinct = len(set(epsilons) - {None}) == len(epsilons) == count
                return distinct and epsilons[0] == pytest.approx(first)

            live.until(dealt)
        assert_ratio(live.until(lambda s: s["inserts"] > 40_000), 8, 500)

        live.process.kill()
        live.ended()

    for shards, ending, code in ((1, signal.SIGKILL, -9), (2, signal.SIGTERM, 0)):
        killed = live.run.status()
        assert killed["state"] == "failed"
        with Live(out, "resume", out, "--shards", shards) as live:
            status = live.until(lambda s, old=killed: s["steps"] > old["steps"])
            assert status["replay_size"] >= killed["replay_size"]
            live.until(lambda s, old=killed: s["updates"] > old["updates"])
            live.process.send_signal(ending)
            assert live.ended() == code
    status = live.run.status()
    assert status["state"] == "stopped"
    assert_ratio(status, 8, 500)
    assert qfleet.load_policy(out).updates == status["updates"]


def slowed(live, name, stage):
    """Pause a role for most of the time, until the status blames its stage."""
    process = psutil.Process(live.role(name)["pid"])

    def blamed():
        process.suspend()
        time.sleep(0.5)
        process.resume()
        status = live.run.status()
        return status["bottleneck"] == stage and "not answered" not in status["advice"]

    wait_for(blamed, f"{stage} to be named")


def test_status_names_the_slow_stage_and_a_paused_role_stops_the_others(tmp_path):
    out, other_out = tmp_path / "run", tmp_path / "other"
    train = ("train", "probes:Slow", "--actors", "1", "--samples-per-insert", "64", *ENDLESS)
    settings = ("hidden=16", "warmup=200", "env_args.seconds=0.0005", "env_processes=false")
    with (
        Live(out, *train, *settings, "--out", out, cwd=TESTS) as live,
        Live(other_out, *train, *settings, "--out", other_out, cwd=TESTS) as other,
    ):
        other.until(lambda s: s["updates"])
        live.until(lambda s: s["updates"])
        subprocess.run([*QFLEET, "stop", other_out], check=True)  # the first goes on
        assert other.ended() == 0
        live.until_it_learns_on()

        process = psutil.Process(live.role("actor-0")["pid"])
        slowed(live, "actor-0", "actors")
        slowed(live, "shard-0", "replay")
        slowed(live, "learner", "learner")
        assert sum(t.user_time + t.system_time > 0.5 for t in process.threads()) <= 3

        for name, stage in (("shard-0", "replay"), ("learner", "learner")):
            before, process = live.run.status(), psutil.Process(live.role(name)["pid"])
            process.suspend()
            status = live.until(lambda s, name=name: f"{name} has not answered" in s["advice"])
            process.resume()
            assert status["bottleneck"] == stage
            assert status["steps"] - before["steps"] < 2000  # no queue grows
            live.until_it_learns_on()
        live.run.stop()
        assert live.ended() == 0


def test_pictures_that_do_not_compress_train_at_the_largest_size(tmp_path):
    """A batch of them, and an actor's segment, each pass the usual limit of a message."""
    out, sizes = tmp_path / "run", ("--capacity", "120", "--warmup", "100", "--steps", "120")
    settings = ("env_args.side=1024", "batch_size=16", "cut_returns=false", "samples_per_insert=1")
    train = ("train", "probes:Static", "--out", out, *sizes, *ENDLESS[2:], *settings)
    with Live(out, *train, "save_replay=false", "double=false", cwd=TESTS) as live:
        assert live.ended() == 0
    status = live.run.status()
    assert (status["inserts"], status["bad_messages"], status["updates"]) == (120, 0, 1)


def test_in_a_users_own_ray_session(tmp_path):
    script = """
        import os, sys, gymnasium, ray, torch
        import qfleet
        from probes import Faulty, Slow
        from qfleet.fleet import ray_session

        def make():  # as in a notebook: no other process can import it
            assert os.environ["HOME"] == home and torch.get_num_threads() == 1
            return gymnasium.make("CartPole-v1")

        home, quiet = os.environ["HOME"], {"progress": False, "device": "cpu"}
        with ray_session.private(dashboard=False, gpus=1):  # as Ray may count another maker's
            network = torch.nn.Linear(4, 8)
            run = qfleet.train(make, network=network, steps=2000, out="a", progress=False)
            status = run.status()
            if not torch.cuda.is_available():
                assert "The learner runs on the CPU, because" in status["events"][0]["message"]
            assert (status["inserts"], status["samples"]) == (2000, 16 * 1600), status
            assert status["eval_score"] and status["roles"][0]["pid"] != os.getpid()

            def stop_once_grown(record):
                if record.get("actors") == 2:
                    open("b/stop.request", "w").write("{}")

            ray.cluster_resources = lambda: {"CPU": 3}
            slow = {"callback": stop_once_grown, "warmup": 100, "eval_share": 0, "time": 120}
            slow["env_processes"] = False
            assert qfleet.train(Slow, out="b", **slow, **quiet).status()["state"] == "stopped"
            assert ray.is_initialized()

            def faulty(driver=os.getpid()):  # it passes the trial, and fails an actor's first step
                return Faulty(after=30 if os.getpid() == driver else 0)

            qfleet.train(faulty, env_processes=False, out="c", **quiet)
    """
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | {"PYTHONPATH": str(TESTS)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "QfleetError: actor-0 failed" in result.stderr, result.stderr
    assert 'raise ZeroDivisionError("the user\'s own bug")' in result.stderr
    assert qfleet.Run(tmp_path / "c").status()["restarts"] == 0
