"""Time other libraries on the same work as qfleet, each in an environment of its own.

The peers' requirements conflict with one another and with qfleet's, so none is imported here.
Each has a script, `<name>_peer.py`, that runs in a virtual environment under `.peers/`.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent
ENVIRONMENTS = SCRIPTS.parents[1] / ".peers"

_PSUTIL = "psutil==7.2.2"  # for the meter
_TORCH = "torch==2.16.0"
_ATARI = ("ale-py==0.12.1", "opencv-python-headless==5.1.0.95")
_SB3 = ("stable-baselines3==2.9.2", _TORCH, _PSUTIL)
REQUIREMENTS: dict[str, tuple[str, ...]] = {
    "sb3": (*_SB3, *_ATARI),
    "sb3_tasks": (*_SB3, "gymnasium[box2d]", "minatar==1.0.15", "minigrid==3.4.0"),
    "rllib": ("ray[rllib]==2.61.0", _TORCH, *_ATARI, _PSUTIL),
    "envpool": ("envpool==1.4.0", _TORCH, _PSUTIL),
    "reverb": ("dm-reverb==0.14.0", "tensorflow-cpu==2.15.1", _PSUTIL),
    "cpprb": ("cpprb==11.0.0", _PSUTIL),
}
# Reverb links against one TensorFlow release, whose wheels end at Python 3.11.
_PYTHONS = {"reverb": "python3.11"}

# Figures are per CPU second, and a pool of threads spends CPU seconds on waiting.
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
}

# By default Ray listens on the LAN address and reports its usage.
_RAY_STAYS_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}


class PeerError(RuntimeError):
    """A peer could not be installed, or its task failed."""


def run_peer(name: str, task: str, **options: object) -> dict[str, float]:
    """Run one task of a peer, installing the peer first if need be, and return its figures.

    `options` become the keyword arguments of the function named `task` in the peer's script.
    """
    python = install_peer(name)
    with tempfile.TemporaryDirectory(prefix="peer-home-") as home:
        # Ray asks the cloud metadata services where it runs unless its home holds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        output = _run(
            f"{name} failed at {task!r}",
            [python, SCRIPTS / f"{name}_peer.py", task, json.dumps(options, default=str)],
            {**_ONE_THREAD, **_RAY_STAYS_LOCAL, "HOME": home, "CUDA_VISIBLE_DEVICES": ""},
        )
    try:
        return {key: float(value) for key, value in json.loads(output.splitlines()[-1]).items()}
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise PeerError(f"{name} printed no figures for {task!r}:\n{_tail(output)}") from error


def install_peer(name: str) -> Path:
    """Return the interpreter of a peer's environment, which is built on first use."""
    if name not in REQUIREMENTS:
        raise PeerError(f"unknown peer {name!r}; choose from {', '.join(REQUIREMENTS)}")
    root = ENVIRONMENTS / name
    python = root / "bin" / "python"
    # Written last, so that an interrupted install or a changed pin starts afresh.
    receipt = root / "installed.txt"
    wanted = "\n".join(REQUIREMENTS[name]) + "\n"
    if not (python.exists() and receipt.exists() and receipt.read_text() == wanted):
        print(f"Installing {name} into {root}", file=sys.stderr)
        failure = f"could not install {name}"
        _run(failure, [_PYTHONS.get(name, sys.executable), "-m", "venv", "--clear", root], {})
        # Most modules are never imported, and compiling them takes longer than the rest.
        _run(failure, [python, "-m", "pip", "install", "--no-compile", *REQUIREMENTS[name]], {})
        receipt.write_text(wanted)
    return python


def _run(failure: str, command: list[str | Path], variables: Mapping[str, str]) -> str:
    """Return what a command prints, or raise `PeerError` with the end of its error output."""
    environment = {**os.environ, **variables}
    environment.pop("PYTHONPATH", None)  # it would put our packages ahead of the peer's
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each run would compile torch again
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
    except OSError as error:
        raise PeerError(f"{failure}: {error}") from error
    with process:
        try:
            output, errors = process.communicate()
        finally:
            # A server left behind by a crash or by Ctrl-C would slow every later measurement.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise PeerError(f"{failure} (exit status {process.returncode}):\n{_tail(errors)}")
    return output


def _tail(text: str) -> str:
    return "\n".join(text.splitlines()[-20:])
