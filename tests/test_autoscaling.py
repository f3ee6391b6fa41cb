"""Runs on a cluster that starts with no workers."""

import subprocess

import pytest

from autoscaler import AutoscaledCluster
from hosts import Network, needs_hosts
from live import QFLEET, TESTS, Live, wait_for

pytestmark = needs_hosts
LIGHT = ("--steps", "1e9", "--warmup", "100", "--set", "hidden=16", "eval_share=0")
LIGHT += ("env_processes=false",)  # so that it takes actors to go faster


@pytest.fixture
def cluster(tmp_path):
    with Network() as network:
        yield AutoscaledCluster(network.add_host([tmp_path]))


def train(cluster, out, *options):
    arguments = ("train", "probes:Slow", "--address", "auto", "--out", out, *options, *LIGHT)
    env = cluster.env | {"PYTHONPATH": str(TESTS)}
    return Live(out, *arguments, prefix=cluster.host.prefix, env=env)


def playing(status):
    return [role for role in status["roles"] if role["role"] == "actor" and role["rate"]]


def waiting(live, words):
    def found():
        status = (
            live.run.is_live() and (live.run.path / "status.json").exists() and live.run.status()
        )
        return status and words in (status["waiting_for"] or {}).get("what", "") and status

    return wait_for(found, words)


def test_nodes_come_for_actors_and_go_after_shrinking(cluster, tmp_path):
    assert cluster.workers() == 0
    sleepy = ("--samples-per-insert", "1", "--set", "env_args.seconds=0.02")
    with train(cluster, tmp_path / "run", "--actors", "3", *sleepy) as live:
        status = waiting(
            live, "a node for the learner and 3 CPUs for 3 actors, from the autoscaler"
        )
        assert status["waiting_for"]["since"] <= status["wall_seconds"]
        live.until(lambda s: len(playing(s)) == 3 and s["updates"] and not s["waiting_for"])
        assert cluster.workers() == 2

        live.run.scale(7)
        status = live.until(lambda s: len(playing(s)) == 7)
        assert cluster.workers() == 4
        # Every node gets weights that were made after it came.
        live.until(
            lambda s: all(s["updates"] - r["weight_lag"] > status["updates"] for r in playing(s))
        )

        live.run.scale(9)
        waiting(live, "1 CPU for 1 actor, which the autoscaler cannot provide")
        shown = subprocess.check_output([*QFLEET, "status", live.run], text=True)
        assert "\nwaiting    for 1 CPU for 1 actor" in shown
        assert ", since 0:0" in shown

        live.run.scale(2)
        live.until(lambda s: s["actors"] == 2 and not s["waiting_for"])
        wait_for(lambda: cluster.workers() == 1, "the idle nodes to go")

        live.run.scale("auto")  # the learner starves
        status = live.until(lambda s: s["actors"] > 2 and cluster.workers() > 1)
        live.until(lambda s: len(playing(s)) > 2)
        assert status["restarts"] == 0
        live.run.stop()
        assert live.process.wait() == 0


def test_a_gpu_is_waited_for_and_tried(cluster, tmp_path):
    """Ray counts a GPU on that node, and there is none that torch could use."""
    if subprocess.call(["test", "-e", "/dev/nvidiactl"]) == 0:
        pytest.skip("this machine has a GPU")
    with train(cluster, tmp_path / "run", "--device", "cuda", "--actors", "1") as live:
        assert live.process.wait(150) == 1
        log = live.log.read_text()
        assert "Waiting for a GPU for the learner" in log
        assert "learner: device is cuda, but torch " in log
