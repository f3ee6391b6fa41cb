"""Starting a private Ray, or joining a cluster."""

import contextlib
import logging
import os
import secrets
import site
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from qfleet.fleet import scratch
from qfleet.planning import hardware
from qfleet_core.errors import QfleetError

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"
)
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}
_JOIN_SECONDS = 5
_MAX_TMPDIR_BYTES = 30  # Ray adds about 70 for a socket, whose path may have 107
_USE_A_JOB = "From outside the cluster, use `ray job submit`."


class NoCluster(QfleetError):
    pass


@dataclass(frozen=True)
class Session:
    dashboard_url: str | None
    private: bool = False  # then all of it is on this machine, and ours alone
    token_path: str | None = None  # what the dashboard will ask for


def has_cluster(address: str | None) -> bool:
    """Whether there is a Ray to use: the one named, the user's own, or that of a Ray job."""
    running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return bool(address or running or os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR"))


@contextlib.contextmanager
def joined(address: str | None) -> Iterator[Session]:
    import ray

    if ray.is_initialized():  # the user's: it stays up
        if ray.util.client.ray.is_connected():
            raise QfleetError(f"qfleet cannot run through Ray Client (ray://). {_USE_A_JOB}")
        yield Session(_dashboard_url())
        return
    # Ray lets the variable stand in for `auto`.
    _check_reachable(address if address and address != "auto" else os.getenv("RAY_ADDRESS", "auto"))
    try:
        ray.init(address or "auto", **_QUIET)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise NoCluster(f"Cannot join the Ray cluster at {address}: {error}") from error
    try:
        yield Session(_dashboard_url())
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would retry for minutes."""
    if "://" in address or address == "local":
        raise QfleetError(
            f"The address is `auto` or the head's HOST:PORT, not {address}. {_USE_A_JOB}"
        )
    if address not in ("auto", ""):
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _JOIN_SECONDS).close()
        except (OSError, ValueError, OverflowError) as error:
            raise NoCluster(f"No Ray cluster answers at {address}: {error}.") from error


@contextlib.contextmanager
def private(dashboard: bool = True, gpus: int = 0) -> Iterator[Session]:
    """A Ray that listens on loopback only and contacts no other host."""
    with scratch.scratch(secrets.token_hex(8)) as home:
        token = _token_settings(home)
        settings = token | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: stay on loopback
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        with mock.patch.dict(os.environ, settings):
            import ray
            from ray._private import ray_constants
            from ray._private.authentication.authentication_token_setup import (
                AuthenticationTokenLoader,
            )

            tokens = AuthenticationTokenLoader.instance()
            tokens.reset_cache()
            # Ray reads the two switches on import, which the user may have done already.
            switches: dict[str, Any] = {
                "ENABLE_RAY_CLUSTER": False,
                "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
            }
            try:
                with mock.patch.multiple(ray_constants, **switches):
                    with mock.patch.dict(os.environ, _head_settings(home)):
                        ray.init(
                            "local",
                            include_dashboard=dashboard,
                            num_cpus=hardware.cores(),
                            num_gpus=gpus,  # as torch has found, and not as Ray would
                            object_store_memory=min(2**31, hardware.memory() // 8),
                            **_QUIET,
                        )
                    yield Session(_dashboard_url(), True, token.get("RAY_AUTH_TOKEN_PATH"))
            finally:
                ray.shutdown()
                tokens.reset_cache()


def _token_settings(home: Path) -> dict[str, str]:
    """The user's own token if there is one, or else one that ends with this Ray."""
    if "RAY_AUTH_TOKEN" in os.environ:
        return {}
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if not path.exists():
        path = home / "auth_token"
        path.write_text(secrets.token_hex(32))
    return {"RAY_AUTH_TOKEN_PATH": str(path)}


def _head_settings(home: Path) -> dict[str, str]:
    """Each role gets the real HOME and TMPDIR back before any of the user's code runs."""
    # Without this file in its HOME, Ray asks the clouds' metadata services where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    too_long = [
        name
        for name in ("TMPDIR", "RAY_TMPDIR")
        if len(os.fsencode(os.getenv(name, ""))) > _MAX_TMPDIR_BYTES
    ]
    return {
        **ONE_THREAD,
        **dict.fromkeys(too_long, str(scratch.ROOT)),
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",  # opting out is itself reported
        "RAY_worker_niceness": "0",
    }


def current_address() -> str:
    """Where another process on this machine can join the Ray that this one is in."""
    import ray

    return str(ray.get_runtime_context().gcs_address)


def _dashboard_url() -> str | None:
    from ray._private.worker import get_dashboard_url

    url = get_dashboard_url()
    return f"http://{url}" if url else None
