"""A cached kernel is used for as long as its sources stay the same, and no longer."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {
    "__init__": "",
    "constants": "STEP = 1\n",
    "callee": """
from qfleet_core.kernels.compiling import inlined
from qfleet_probe.constants import STEP

@inlined
def advance(x):
    return x + STEP
""",
    "caller": """
from qfleet_core.kernels.compiling import compiled, compiled_for
from qfleet_probe import callee

@compiled
def plain(x):
    return callee.advance(x)

def closure(factor):
    @compiled_for(factor)
    def kernel(x):
        return factor * callee.advance(x)
    return kernel
""",
}
PROBE = """
from qfleet_probe.caller import closure, plain
kernels = plain, closure(10)
print([k(0) for k in kernels], "cached" if all(k.stats.cache_hits for k in kernels) else "fresh")
"""


def test_a_change_in_a_callees_import_compiles_the_callers_again(tmp_path):
    package = tmp_path / "qfleet_probe"
    package.mkdir()
    for name, source in SOURCES.items():
        (package / f"{name}.py").write_text(source)

    def probe():
        return subprocess.check_output([sys.executable, "-c", PROBE], cwd=tmp_path, text=True)

    assert probe() == "[1, 10] fresh\n"
    assert probe() == "[1, 10] cached\n"
    (package / "constants.py").write_text("STEP = 22\n")
    assert probe() == "[22, 220] fresh\n"


def test_no_kernel_is_cached_another_way():
    folders = ("actors", "core", "learner", "qfleet", "replay_server")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    cached = [path.name for path in sources if re.search(r"\bcache=True", path.read_text())]
    assert cached == ["compiling.py"]
