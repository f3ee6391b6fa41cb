"""Writing that a kill or a full disk cannot leave half done."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from qfleet_core.errors import QfleetError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file when the disk refuses."""
    try:
        yield
    except OSError as error:
        raise QfleetError(f"Cannot write {path}: {error.strerror}.") from error


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
