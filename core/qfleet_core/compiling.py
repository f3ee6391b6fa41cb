"""Numba kernels that are compiled, and cached on disk, once for each set of constants."""

from collections.abc import Callable
from typing import Any

from numba import njit

Kernel = Callable[..., None]


def compiled_for(*constants: int, **options: Any) -> Callable[[Kernel], Kernel]:
    """Decorates a closure over these constants.

    Numba names symbols and cache files after the function. Variants that share a name can take
    one another's place when several processes have compiled them.
    """

    def compile_(kernel: Kernel) -> Kernel:
        kernel.__qualname__ += "".join(f"_{constant:d}" for constant in constants)
        compiled: Kernel = njit(cache=True, nogil=True, **options)(kernel)
        return compiled

    return compile_
