"""Where a result may go."""

from pathlib import Path

from qfleet_core.errors import QfleetError


def require_destination(path: Path, *suffixes: str) -> None:
    """Refuse before the slow work. The suffix keeps a slip from replacing another kind of file."""
    if path.suffix.lower() not in suffixes:
        raise QfleetError(f"Cannot write {path}: the name must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise QfleetError(f"Cannot write {path}: there is no folder {path.parent}.")
