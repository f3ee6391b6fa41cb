"""Moving a shard's journal between the run folder and a node that cannot see that folder."""

from pathlib import Path
from typing import Any

import ray

from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically

_FILE_SECONDS = 120


def send(host: Any, here: Path, there: Path) -> None:
    """What the node already has is at least as new, and stays."""
    present = ray.get(host.list_files.remote(there), timeout=_FILE_SECONDS)
    for path in sorted(here.glob("[!.]*")):
        if path.name not in present:
            call = host.write_file.remote(there / path.name, path.read_bytes())
            ray.get(call, timeout=_FILE_SECONDS)


def fetch(host: Any, there: Path, here: Path) -> None:
    """Nothing is deleted on either side until every file has arrived."""
    here.mkdir(parents=True, exist_ok=True)
    try:
        names = ray.get(host.list_files.remote(there), timeout=_FILE_SECONDS)
        for name in names:
            data = ray.get(host.read_file.remote(there / name), timeout=_FILE_SECONDS)
            write_atomically(here / name, data)
        for path in list(here.iterdir()):
            if path.name not in names:
                path.unlink()
        ray.get(host.remove_folder.remote(there), timeout=_FILE_SECONDS)
    except ray.exceptions.RayError as error:
        raise QfleetError(f"Could not fetch the replay from {there} on its node.") from error
