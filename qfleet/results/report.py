"""Compares runs and sweeps, in a page or a table."""

from collections.abc import Sequence
from pathlib import Path

from qfleet.results.destination import require_destination
from qfleet.results.findings import Findings
from qfleet.results.page import as_html
from qfleet.results.tables import as_csv, as_json
from qfleet.run import Run
from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically

_FORMATS = {".html": as_html, ".htm": as_html, ".csv": as_csv, ".json": as_json}
_OWN_FILES = ("run.json", "status.json", "sweep.json")


def write_report(runs: Sequence[Run], out: Path) -> list[str]:
    """`runs` are run or sweep folders. Returns the report's notes."""
    require_destination(out, *_FORMATS)
    if out.name.lower() in _OWN_FILES:
        raise QfleetError(f"Cannot write {out}: runs and sweeps keep that name for themselves.")
    findings = Findings.of(runs)
    text = _FORMATS[out.suffix.lower()](findings)
    write_atomically(out, text.encode(errors="replace"))  # a path need not be UTF-8
    return [note.text for note in findings.notes]
