"""Moving a shard's journal between the run folder and a node that cannot see that folder."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from qfleet.fleet.scratch import make_private_folder
from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically

_FILE_SECONDS = 120


def send(host: Any, here: Path, there: Path) -> None:
    """What the node already has is at least as new, and stays."""
    present = _on(host, _list, there)
    for path in sorted(here.glob("[!.]*")):
        if path.name not in present:
            _on(host, _write, there / path.name, path.read_bytes())


def fetch(host: Any, there: Path, here: Path) -> None:
    """Nothing is deleted on either side until every file has arrived."""
    here.mkdir(parents=True, exist_ok=True)
    try:
        names = _on(host, _list, there)
        for name in names:
            write_atomically(here / name, _on(host, Path.read_bytes, there / name))
        for path in list(here.iterdir()):
            if path.name not in names:
                path.unlink()
        _on(host, _remove, there)
    except ray.exceptions.RayError as error:
        raise QfleetError(f"Could not fetch the replay from {there} on its node.") from error


def _on(host: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it in that Ray actor's process."""
    call = host.__ray_call__.remote(lambda _, *given: function(*given), *arguments)
    return ray.get(call, timeout=_FILE_SECONDS)


def _list(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("[!.]*"))


def _write(path: Path, data: bytes) -> None:
    make_private_folder(path.parent.parent)
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, data)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):  # another shard still uses it
        folder.parent.rmdir()
