"""deploy/ray-cluster.yaml through `ray up`, with the local provider in place of AWS."""

import shlex
import sys
import time

import pytest
import yaml
from machines import (
    CHECKOUT,
    ENVIRONMENT,
    HOME,
    SMALL_RUN,
    machines,
    until_it_has_stopped,
    until_it_trains,
    wait_for,
)

from qfleet import Run

SSHD = """
HostKey {key}
AuthorizedKeysFile {key}.pub
StrictModes no
SetEnv RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL={RAY_USAGE_STATS_REPORT_URL}
"""


def without_aws(head, worker, key):
    """The real file, less its instances and what it would download."""
    config = yaml.safe_load((CHECKOUT / "deploy" / "ray-cluster.yaml").read_text())
    del config["available_node_types"], config["head_node_type"], config["head_setup_commands"]
    return config | {
        "provider": {"type": "local", "head_ip": head.ip, "worker_ips": [worker.ip]},
        "auth": {"ssh_user": "root", "ssh_private_key": str(key)},
        "max_workers": 1,
        "setup_commands": [line for line in config["setup_commands"] if ".bashrc" in line],
    }


@pytest.fixture
def cluster(tmp_path):
    key = tmp_path / "key"
    (tmp_path / "sshd_config").write_text(SSHD.format(key=key, **ENVIRONMENT))
    with machines(tmp_path, "laptop", "head", "worker") as (laptop, *nodes):
        laptop.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        for node in nodes:
            node.run("mkdir", "/run/sshd")
            node.run("ln", "-s", sys.prefix, f"{HOME}/venv")
            node.serve("/usr/sbin/sshd", "-D", "-e", "-f", tmp_path / "sshd_config")
        (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(without_aws(*nodes, key)))
        try:
            yield laptop, *nodes
        finally:
            logs = "tail -n 30 /tmp/ray/session_latest/logs/monitor.* /tmp/ray/*t/logs/job-driver*"
            print(nodes[0].run("sh", "-c", logs, check=False))


def test_a_launched_cluster_trains_stops_and_resumes(cluster, tmp_path):
    laptop, head, worker = cluster
    file, run = tmp_path / "cluster.yaml", Run(tmp_path / "run")

    def on_head(*command):
        return laptop.run("ray", "exec", file, shlex.join(map(str, command)))

    def job(action, *arguments):
        address = "--address=http://127.0.0.1:8265"
        return laptop.run("ray", "job", action, address, *arguments)

    # With the local provider, Ray 2.61's autoscaler v2 never finds the head and starts no worker.
    laptop.run("env", "RAY_UP_enable_autoscaler_v2=0", "ray", "up", "--yes", file)
    laptop.serve("ray", "dashboard", file)
    wait_for(lambda: "/4.0 CPU" in on_head("ray", "status"), "the autoscaler to start the worker")
    token = f"{HOME}/.ray/auth_token"
    assert worker.run("cat", token) == laptop.run("cat", token)

    train = ("qfleet", "train", "--out", run.path, *SMALL_RUN)
    job("submit", "--submission-id=first", "--no-wait", "--", *train)
    before = until_it_trains(run, [head, worker])
    assert "running" in on_head("qfleet", "status", run.path)
    # Held up like this, the driver needs more than the 3 seconds that Ray gives by default.
    (driver,) = head.run("pgrep", "--exact", "qfleet").split()
    head.run("kill", "-STOP", driver)
    job("stop", "--no-wait", "first")
    time.sleep(8)
    head.run("kill", "-CONT", driver)
    stopped = until_it_has_stopped(run, before)

    # What Kubernetes does when it deletes the pods: the workers end while the head's hook runs.
    script = f"{HOME}/qfleet/deploy/kuberay-head.sh"
    job("submit", "--submission-id=second", "--no-wait", "--", script, "train", run.path)
    before = until_it_trains(run, [head, worker])
    assert before["updates"] > stopped["updates"]
    worker.run("ray", "stop")
    head.run(script, "stop")
    assert not run.is_live()
    until_it_has_stopped(run, before)
    wait_for(lambda: "failed" in job("status", "second"), "the job to fail, so that it is retried")
