"""The CPU's counterpart of a CUDA graph.

With a small dense network, torch spends more time on modules, autograd and allocation than on
arithmetic. So the kernels of one call are captured, and from then on run again in place.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class CpuGraph[Result]:
    """`work` must read its input from the same tensors each time. Its result is overwritten."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work = work
        self._kernels: list[Callable[[], object]] = []

    def __call__(self) -> Result:
        if not self._kernels:
            with Capture(self._note):
                self._result = self._work()
        else:
            with torch.inference_mode():
                for kernel in self._kernels:
                    kernel()
        return self._result

    def _note(self, op: Any, call: functools.partial, result: Any) -> None:
        if not op.is_view:  # a view follows its base by itself
            self._kernels.append(repeater(op, call, result))


class Capture(TorchDispatchMode):
    """Tells `note` of each kernel that has run: its operator, the call and the result."""

    def __init__(self, note: Callable[[Any, functools.partial, Any], None]) -> None:
        super().__init__()
        self._note = note

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(op, *args, **kwargs or {})
        result = call()
        self._note(op, call, result)
        return result


def repeater(op: Any, call: functools.partial, result: Any) -> Callable[[], object]:
    """A call that leaves its result where the captured one is."""
    if op._schema.is_mutable:
        return call
    inputs = [(argument.name, argument.type) for argument in op._schema.arguments]
    for name in op.overloadpacket.overloads() if isinstance(result, Tensor) else ():
        variant = getattr(op.overloadpacket, name)
        *rest, last = variant._schema.arguments
        if last.is_out and [(argument.name, argument.type) for argument in rest] == inputs:
            return functools.partial(
                variant._op, *call.args, **call.keywords, **{last.name: result}
            )

    def compute_and_copy() -> None:
        pairs = (
            [(result, call())] if isinstance(result, Tensor) else zip(result, call(), strict=True)
        )
        for old, new in pairs:
            if old is not None:
                old.copy_(new)

    return compute_and_copy
