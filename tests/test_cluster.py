"""A real Ray cluster of three nodes that share no disk."""

import os
import secrets
import shlex
import sys
import time
from pathlib import Path

import pytest

import qfleet
from hosts import Network, needs_hosts
from live import Live, role_in

ENVIRONMENT = """
import gymnasium
from my_limits import STEPS

def make():
    return gymnasium.make("CartPole-v1", max_episode_steps=STEPS)
"""


def start_ray(host, env, *options):
    ray = Path(sys.executable).with_name("ray")
    small = ("--object-store-memory=200000000", f"--node-ip-address={host.ip}")
    # Without this file Ray would ask the clouds' metadata services where it runs.
    host.shell("mkdir -p /tmp/home; echo '{}' > /tmp/home/ray_bootstrap_config.yaml")
    command = shlex.join([str(ray), "start", *small, *options])
    host.shell(
        f"{command} > /tmp/ray-start.log 2>&1 || cat /tmp/ray-start.log >&2", env=os.environ | env
    )


@needs_hosts
def test_a_cluster_trains_through_a_partition_and_the_loss_of_a_node(tmp_path):
    token = secrets.token_hex(32)
    env = {"HOME": "/tmp/home", "RAY_AUTH_TOKEN": token, "RAY_USAGE_STATS_ENABLED": "0"}
    env["RAY_USAGE_STATS_REPORT_URL"] = "file:///dev/null"
    (tmp_path / "my_env.py").write_text(ENVIRONMENT)
    (tmp_path / "my_limits.py").write_text("STEPS = 50")
    out = tmp_path / "run"
    with Network() as network:
        head, large, small = (network.add_host(keep) for keep in ([tmp_path], [], []))
        address = f"{head.ip}:6379"
        start_ray(head, env, "--head", "--num-cpus=0", "--include-dashboard=false")
        start_ray(large, env, f"--address={address}", "--num-cpus=2")
        start_ray(small, env, f"--address={address}", "--num-cpus=1")
        train = ("train", f"{tmp_path}/my_env.py:make", "--address", address, "--out", out)
        options = ("--actors", "3", "--steps", "1e9", "--samples-per-insert", "64")
        settings = ("--set", "hidden=16", "checkpoint_every=2", "eval_share=0")
        with Live(out, *train, *options, *settings, prefix=head.prefix, env=env) as live:
            status = live.until(lambda s: s["updates"] > 500 and all(r["rate"] for r in s["roles"]))
            nodes = {role["name"]: role["node"] for role in status["roles"]}
            assert nodes["learner"] == nodes["shard-0"] == large.ip
            assert set(nodes.values()) == {large.ip, small.ip}
            with pytest.raises(qfleet.QfleetError, match="room for 3 actors, not 4"):
                live.run.scale(4)
            (remote,) = (name for name, node in nodes.items() if node == small.ip)

            network.cut(small)
            time.sleep(25)  # past the 20 seconds after which Ray's workers hang up
            assert live.run.status()["updates"] > status["updates"]
            assert role_in(live.run.status(), remote)["rate"] == 0
            network.mend(small)
            before = live.until(lambda s: role_in(s, remote)["rate"] > 0)
            assert before["restarts"] == 0

            large.kill()
            live.until(
                lambda s: {role_in(s, n)["node"] for n in ("learner", "shard-0")} == {small.ip}
            )
            status = live.until(lambda s: s["updates"] > before["updates"] + 200)
            status = live.until(
                lambda s: "2 CPUs for 2 actors, until other jobs" in str(s["waiting_for"])
            )
            log = live.log.read_text()
            assert f"its node {large.ip} is gone" in log
            assert f"shard-0 is back on {small.ip} with 0 transitions" in log
            live.run.stop()
            assert live.process.wait() == 0

    status = live.run.status()
    assert qfleet.load_policy(out).updates == status["updates"]
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(token.encode() in data for data in written)
    # The replay came home from its node.
    after = qfleet.resume(out, in_process=True, actors=1, steps=status["steps"] + 8, progress=False)
    assert after.status()["replay_size"] == status["replay_size"] + 8
