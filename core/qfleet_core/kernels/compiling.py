"""Numba kernels that are cached on disk for as long as all their sources stay the same.

Numba builds a kernel's callees and constants into it, but watches only the kernel's own file. It
names symbols and cache files after the function, so here the name gets a digest of the sources.
"""

import ast
import functools
import hashlib
import sys
from collections.abc import Callable
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from numba import njit

Kernel = Callable[..., Any]


def compiled(kernel: Kernel, **options: Any) -> Kernel:
    kernel.__qualname__ += f"_{_digest(kernel.__module__)}"
    dispatcher: Kernel = njit(cache=True, nogil=True, **options)(kernel)
    return dispatcher


def inlined(kernel: Kernel) -> Kernel:
    return compiled(kernel, inline="always")


def compiled_for(*constants: int, **options: Any) -> Callable[[Kernel], Kernel]:
    """Decorates a closure over these constants.

    Variants that share a name can take one another's place when several processes have compiled
    them.
    """

    def compile_(kernel: Kernel) -> Kernel:
        kernel.__qualname__ += "".join(f"_{constant:d}" for constant in constants)
        return compiled(kernel, **options)

    return compile_


@functools.cache
def _digest(module: str) -> str:
    """Of this module's source, and of those of ours that it imports, at any depth."""
    reached = {module}
    while more := {name for known in reached for name in _imports(known)} - reached:
        reached |= more
    return hashlib.sha256(b"".join(map(_source, sorted(reached)))).hexdigest()[:12]


@functools.cache
def _imports(module: str) -> set[str]:
    names = []
    for node in ast.parse(_source(module)).body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            written = "." * node.level + (node.module or "")
            parent = resolve_name(written, sys.modules[module].__package__)
            names += [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
    return {name for name in names if name.startswith("qfleet") and name in sys.modules}


@functools.cache
def _source(module: str) -> bytes:
    return Path(str(sys.modules[module].__file__)).read_bytes()
