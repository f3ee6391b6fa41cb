"""Test hosts dressed as machines: a name, a home, daemons, and no route beyond their bridge."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import qfleet
from hosts import SUBNET, Network
from live import TESTS

CHECKOUT = TESTS.parent
HOME = "/tmp/home"  # each machine has its own /tmp
PATIENCE = 400  # seconds; three Ray nodes start slowly on two cores
ENVIRONMENT = {
    "HOME": HOME,
    "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
    "LANG": "C.UTF-8",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",  # opting out is itself reported
}
SMALL_RUN = (
    *("CartPole-v1", "--actors", "3", "--steps", "1e9", "--samples-per-insert", "64"),
    # No checkpoint falls due, so any that is found comes from the stop.
    *("--set", "hidden=16", "eval_share=0", "checkpoint_every=3600"),
)
_PACKAGES = {
    "ip": "iproute2",
    "sysctl": "procps",
    "munged": "munge",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "rsync": "rsync",
}


class Machine:
    def __init__(self, network, name, names, shared):
        # With `keep` a host has its own pids, so the launcher's `ray stop` sees nothing else.
        host = network.add_host(keep=[shared])
        self.name, self.ip, self.kill = name, host.ip, host.kill
        self._prefix = (*host.prefix, "env", "--chdir", CHECKOUT)
        self._shared = shared
        addresses = (f"{SUBNET}.{number} {peer}" for number, peer in enumerate(names, 1))
        host.shell(f"hostname {name}; ip route del default; mount -t tmpfs tmpfs /run")
        self._replace("/etc/hosts", "\n".join(["127.0.0.1 localhost", *addresses, ""]))
        self._replace("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")
        self._replace("/etc/passwd", Path("/etc/passwd").read_text().replace("/root", HOME, 1))
        # Without this file Ray would ask the clouds' metadata services where it runs.
        host.shell(f"mkdir {HOME}; echo '{{}}' > {HOME}/ray_bootstrap_config.yaml")

    def _replace(self, path, text):
        """For this machine alone."""
        copy = f"/run/{Path(path).name}"
        self.run("sh", "-ec", f"cat > {copy}; mount --bind {copy} {path}", stdin=text)

    def run(self, *command, stdin="", check=True):
        """The command's output."""
        words = [str(word) for word in (*self._prefix, *command)]
        done = subprocess.run(
            words, env=ENVIRONMENT, input=stdin, capture_output=True, text=True, timeout=PATIENCE
        )
        assert not (check and done.returncode), f"{command}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def serve(self, *command):
        """Leave a daemon running until the machine ends."""
        log = shlex.quote(str(self._shared / f"{self.name}-{Path(command[0]).name}.log"))
        self.run("sh", "-c", f'setsid "$@" < /dev/null > {log} 2>&1 &', "serve", *command)


@contextlib.contextmanager
def machines(shared, *names):
    """They have the checkout and the folder `shared` in common. Its logs are shown at the end."""
    path = ENVIRONMENT["PATH"]
    missing = [package for tool, package in _PACKAGES.items() if not shutil.which(tool, path=path)]
    if missing:
        pytest.fail(f"Debian's packages are missing: {' '.join(missing)}", pytrace=False)
    if os.geteuid():
        pytest.fail("Only root can make the test hosts.", pytrace=False)
    try:
        with Network() as network:
            yield [Machine(network, name, names, shared) for name in names]
    finally:
        for log in sorted([*shared.glob("*.log"), *shared.glob("*.out")]):
            print(f"--- {log.name}", *log.read_text().splitlines()[-30:], sep="\n")


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(1)
    return result


def until_it_trains(run, nodes):
    """The status, once actors on just these machines feed a learner that goes on updating."""

    def working():
        if not (run.path / "status.json").exists():
            return None
        status = run.status()
        assert status["state"] != "failed", status["reason"]
        actors = [role for role in status["roles"] if role["name"].startswith("actor")]
        active = {actor["node"] for actor in actors if actor["rate"]}
        return status["state"] == "running" and active == {node.ip for node in nodes} and status

    first = wait_for(working, f"actors on {[node.name for node in nodes]}")

    def further():
        status = working()
        grown = status and all(status[key] > first[key] + 300 for key in ("inserts", "updates"))
        return grown and status

    return wait_for(further, "more steps and updates")


def until_it_has_stopped(run, before):
    """The status of a run that ended in good order, with a checkpoint of its last update."""
    wait_for(lambda: not run.is_live(), "the run to end")
    status = run.status()
    assert status["state"] == "stopped", status["reason"]
    assert qfleet.load_policy(run).updates == status["updates"] >= before["updates"]
    return status
