"""What reports and trackers know of a sweep: a folder with sweep.json, and runs directly in it."""

import json
from pathlib import Path
from typing import Any


def is_sweep(folder: Path) -> bool:
    return (folder / "sweep.json").is_file()


def sweep_of(run: Path) -> Path | None:
    folder = run.resolve().parent
    return folder if is_sweep(folder) else None


def manifest(sweep: Path) -> dict[str, Any]:
    """Empty if it is damaged, since the runs speak for themselves."""
    try:
        return dict(json.loads((sweep / "sweep.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
