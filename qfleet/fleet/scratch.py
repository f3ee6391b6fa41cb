"""Private folders for what must end with a run: sockets, weights and tokens."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from qfleet_core.errors import QfleetError
from qfleet_core.files import writing

# Not TMPDIR, which may be too long for a socket's path, or missing on another node.
ROOT = Path("/tmp")
_PREFIX = "qfleet-live-"


@contextlib.contextmanager
def scratch(name: str) -> Iterator[Path]:
    """Each process that uses a folder holds a lock on it, which ends however the process does.

    So the last to leave removes the folder, and the next run removes those of killed ones.
    """
    folder = ROOT / f"{_PREFIX}{name}"
    try:
        with contextlib.ExitStack() as stack:
            while True:  # until no sweep comes between making it and locking it
                make_private_folder(folder)
                with contextlib.suppress(FileNotFoundError):
                    descriptor = stack.enter_context(_locked(folder, fcntl.LOCK_SH))
                    if os.path.samestat(os.fstat(descriptor), folder.stat()):
                        break
            sweep()
            yield folder
    finally:
        sweep()


def sweep() -> None:
    for folder in ROOT.glob(f"{_PREFIX}*"):
        # It may be in use, another user's, or gone already.
        with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) as held:
            if os.fstat(held).st_uid == os.getuid():
                shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, how)
        yield descriptor
    finally:
        os.close(descriptor)


def make_private_folder(path: Path) -> None:
    with writing(path):
        path.mkdir(mode=0o700, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        found = path.lstat()
        if found.st_uid != os.getuid() or found.st_mode & 0o077:
            raise QfleetError(f"{path} must be a folder that only this user can enter.")
