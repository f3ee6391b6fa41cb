"""Ray's real autoscaler on one test host. Its nodes are raylets that it starts and ends there."""

import json
import os
import secrets
import shlex
import sys
from pathlib import Path

RAY = str(Path(sys.executable).with_name("ray"))
_HEAD = "f" * 51 + "00000"  # the id that Ray's provider for tests expects
_STORE = {"object_store_memory": 100_000_000}


def _config(workers, idle_seconds):
    groups = {
        "ray.head.default": ({"CPU": 0}, 0),
        "cpu": ({"CPU": 2} | _STORE, workers),
        "gpu": ({"CPU": 0, "GPU": 1} | _STORE, 1),
    }
    commands = ("initialization", "setup", "head_setup", "worker_setup")
    commands += ("head_start_ray", "worker_start_ray")
    return {
        "cluster_name": "test",
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "head_node_id": _HEAD,
            **dict.fromkeys(("use_node_id_as_ip", "launch_multiple"), True),
            **dict.fromkeys(("disable_node_updaters", "disable_launch_config_check"), True),
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            name: {"resources": resources, "min_workers": 0, "max_workers": most, "node_config": {}}
            for name, (resources, most) in groups.items()
        },
        "max_workers": workers + 1,
        "idle_timeout_minutes": idle_seconds / 60,
        "upscaling_speed": 10,
        "file_mounts_sync_continuously": False,
        **{f"{when}_commands": [] for when in commands},
        **{key: [] for key in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
        **{key: {} for key in ("auth", "docker", "file_mounts")},
    }


class AutoscaledCluster:
    """A head with no CPUs, and no workers yet. `host` must have its own pids and /tmp."""

    def __init__(self, host, workers=4, idle_seconds=5):
        self.host = host
        self.env = {
            "HOME": "/tmp/home",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
            "RAY_enable_autoscaler_v2": "1",
        }
        # Where this file exists, Ray does not ask the clouds' metadata services where it runs.
        file = "/tmp/home/ray_bootstrap_config.yaml"
        host.shell(
            f"mkdir /tmp/home; cat > {file}", input=json.dumps(_config(workers, idle_seconds))
        )
        head = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        head |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), _HEAD)
        start = [RAY, "start", "--head", "--num-cpus=0", "--include-dashboard=false"]
        start += [f"--autoscaling-config={file}", "--object-store-memory=100000000"]
        host.shell(
            f"{shlex.join(start)} > /tmp/ray-start.log 2>&1 || cat /tmp/ray-start.log >&2",
            env=os.environ | self.env | head,
        )

    def workers(self):
        states = self.host.shell("cat /proc/[0-9]*/stat 2>/dev/null || true").splitlines()
        return sum("(raylet) " in line and "(raylet) Z" not in line for line in states) - 1
