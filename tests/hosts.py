"""Test hosts: namespaces on a bridge of their own, with no way out and no shared /tmp."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from live import TESTS, wait_for

SUBNET = "10.231.0"


def _can_make_hosts():
    tools = all(shutil.which(tool) for tool in ("ip", "unshare", "nsenter"))
    return (
        tools and os.geteuid() == 0 and not subprocess.call(["unshare", "--net", "--mount", "true"])
    )


needs_hosts = pytest.mark.skipif(not _can_make_hosts(), reason="needs root and iproute2")


class Namespace:
    """Held by one process. With its own pids, killing that one ends everything inside."""

    def __init__(self, own_pids):
        kinds = ["--net", "--mount", "--uts", *["--pid"] * own_pids]
        extra = ["--mount-proc"] * own_pids
        # It ignores SIGCHLD so that orphans leave no zombies, which `ray stop` would wait for.
        init = ["env", "--ignore-signal=CHLD", "sleep", "1800"]
        self._holder = subprocess.Popen(["unshare", *kinds, *extra, "--kill-child", *init])
        children = psutil.Process(self._holder.pid).children
        self._init = wait_for(lambda: [c for c in children() if c.name() == "sleep"], "a host")[0]
        self.pid = self._init.pid
        self.prefix = ("nsenter", "-t", str(self.pid), *kinds)
        # No IPv6, whose own chatter would be counted as traffic.
        self.shell("ip link set lo up; sysctl -qew net.ipv6.conf.default.disable_ipv6=1")

    def shell(self, script, **options):
        return subprocess.check_output([*self.prefix, "sh", "-ec", script], text=True, **options)

    def kill(self):
        self._holder.kill()
        self._holder.wait()


class Network:
    def __init__(self):
        self._switch = Namespace(own_pids=False)
        self._switch.shell(
            f"ip link add name lan up type bridge; ip addr add {SUBNET}.254/24 dev lan"
        )
        self._hosts = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for namespace in (*self._hosts, self._switch):
            namespace.kill()

    def add_host(self, keep=None):
        """`keep` lists the only folders under /tmp that it may see; by default it sees all."""
        host = Namespace(own_pids=keep is not None)
        self._hosts.append(host)
        host.port, host.ip = f"port{len(self._hosts)}", f"{SUBNET}.{len(self._hosts)}"
        self._switch.shell(
            f"ip link add name {host.port} up master lan type veth peer name eth0 netns {host.pid}"
        )
        host.shell(
            f"ip addr add {host.ip}/24 dev eth0; ip link set eth0 up;"
            f"ip route add default via {SUBNET}.254"  # which forwards nothing
        )
        if keep is not None:
            host.shell("mount -t tmpfs tmpfs /mnt; mount -t tmpfs tmpfs /dev/shm")
            for folder in (TESTS.parent, Path(sys.prefix), Path(sys.base_prefix), *keep):
                if folder.is_relative_to("/tmp"):
                    inside = shlex.quote(str("/mnt" / folder.relative_to("/tmp")))
                    host.shell(
                        f"mkdir -p {inside}; mount --bind {shlex.quote(str(folder))} {inside}"
                    )
            host.shell("mount --rbind /mnt /tmp")
        return host

    def cut(self, host):
        self._switch.shell(f"ip link set {host.port} nomaster")

    def mend(self, host):
        self._switch.shell(f"ip link set {host.port} master lan")

    def packets_from(self, host):
        line = next(x for x in host.shell("cat /proc/net/dev").splitlines() if "eth0:" in x)
        return int(line.partition(":")[2].split()[9])
