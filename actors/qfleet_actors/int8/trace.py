"""One fp32 pass through a network, as the list of kernels that a new input would have to repeat.

Tensors are told apart by their storage, so views and in-place kernels need no special care.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qfleet_core.agent.network import QNetwork
from qfleet_core.kernels.cpu_graph import Capture

aten = torch.ops.aten
PRODUCTS = (aten.convolution.default, aten.addmm.default, aten.mm.default)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_EXITS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)


@dataclass(eq=False)
class Kernel:
    position: int
    op: Any
    call: functools.partial
    result: Any
    reads: set[int]
    writes: set[int]
    span: tuple[float, float]  # of its result, before a later kernel changes that in place
    readers: list[Kernel] = field(default_factory=list)
    feeds_a_product: bool = False

    @property
    def tensor(self) -> Tensor:
        """Its first result."""
        return _tensors(self.result)[0]


class Trace:
    """Kernels that depend only on the weights are left out: their results stay where they are."""

    def __init__(self, forward: Callable[[], Tensor], inputs: list[Tensor]) -> None:
        self.inputs = _storages(inputs)
        self.varying = set(self.inputs)
        self.kernels: list[Kernel] = []
        with torch.no_grad(), _InsideTorch(self.varying), Capture(self._note):
            self.output = forward()
        # An accumulator starts as a constant, and must be cleared for each input all the same.
        self.kernels = [kernel for kernel in self.kernels if kernel.writes & self.varying]
        self._link()

    def _note(self, op: Any, call: functools.partial, result: Any) -> None:
        reads, writes = _storages([call.args, list(call.keywords.values())]), _storages(result)
        if reads & self.varying and not _READS_VALUES.isdisjoint(op.tags):
            raise NotImplementedError(f"its code depends on a tensor's values, through {op}")
        if writes <= reads and not op._schema.is_mutable:
            return  # a view
        span = (math.nan, math.nan)
        if reads & self.varying or torch.Tag.nondeterministic_seeded in op.tags:
            self.varying |= writes
            if (first := _tensors(result)[0]).is_floating_point() and first.numel():
                span = span_of(first)
        self.kernels.append(Kernel(len(self.kernels), op, call, result, reads, writes, span))

    def _link(self) -> None:
        writers: dict[int, Kernel] = {}
        for kernel in self.kernels:
            for source in {writers[place] for place in kernel.reads if place in writers}:
                source.readers.append(kernel)
            writers |= dict.fromkeys(kernel.writes, kernel)
        for kernel in reversed(self.kernels):
            kernel.feeds_a_product = any(
                reader.op in PRODUCTS or reader.feeds_a_product for reader in kernel.readers
            )


class _InsideTorch(TorchFunctionMode):
    """What NumPy or Python computes from a tensor would be taken for a constant."""

    def __init__(self, varying: set[int]) -> None:
        super().__init__()
        self._varying = varying

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXITS and storage(args[0]) in self._varying:
            raise NotImplementedError(f"its code leaves torch, through {func.__name__}")
        return func(*args, **kwargs or {})


def multiplications(network: QNetwork) -> int:
    """In its convolutions and dense layers, for one observation."""
    counts = []

    def count(op: Any, call: functools.partial, result: Any) -> None:
        if op in PRODUCTS:
            convolves = op is aten.convolution.default
            terms = call.args[1][0].numel() if convolves else len(call.args[-1])
            counts.append(result.numel() * terms)

    with torch.no_grad(), torch.random.fork_rng(devices=[]), Capture(count):
        network.q_values(network.input.blank(2))
    return sum(counts) // 2


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def memory_order(tensor: Tensor) -> list[int]:
    """Its axes, from the outermost in memory."""
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)


def span_of(tensor: Tensor) -> tuple[float, float]:
    low, high = tensor.permute(memory_order(tensor)).aminmax()
    return float(low), float(high)


def _storages(value: Any) -> set[int]:
    return {storage(tensor) for tensor in _tensors(value) if tensor.numel()}


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
