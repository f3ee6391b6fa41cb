"""A GPU's primitives on the CPU: streams, events, pinned memory and graphs.

Kernels run at once, so a missing wait would change no result. Each stream therefore keeps a vector
clock, and raises where a real one would race. A graph records kernels with their Python values
frozen, leaves memory as it was, and refuses what CUDA refuses during a capture.
"""

import contextlib
import functools
import random
import weakref
from collections import Counter
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__tracebackhide__ = True  # pytest would print whole storages, for minutes
aten = torch.ops.aten


class Race(AssertionError):
    """Two streams, or a stream and the host, use the same memory in no fixed order."""


class NotCapturable(AssertionError):
    pass


@contextlib.contextmanager
def fake_gpu():
    """In here every tensor says that it is on a GPU, so the layers take the paths of one."""
    gpu = _Gpu()
    primitives = {
        "Stream": functools.partial(Stream, gpu),
        "Event": functools.partial(Event, gpu),
        "CUDAGraph": functools.partial(Graph, gpu),
        "current_stream": lambda: gpu.current,
        "stream": lambda stream: mock.patch.object(gpu, "current", stream),
        "graph": Graph.capture,
        "is_bf16_supported": lambda including_emulation: True,
    }
    tensors = {"is_cuda": True, "is_cpu": False, "numpy": lambda tensor: gpu.numpy(tensor)}
    with mock.patch.multiple(torch.cuda, **primitives), mock.patch.multiple(Tensor, **tensors), gpu:
        yield


class Stream:
    def __init__(self, gpu):
        self._gpu = gpu
        self.clock = Counter()  # how many launches of each stream come before its next one
        gpu.streams.append(self)

    def wait_stream(self, other):
        self.clock |= other.clock

    def launch(self, what, reads, writes):
        self.clock |= self._gpu.host.clock
        self.clock[self] += 1
        for storage in reads | writes:
            written, used = self._gpu.history.setdefault(storage, (Counter(), Counter()))
            if (used if storage in writes else written) - self.clock:
                raise Race(f"{what} does not wait for an earlier use of its memory")
            used[self] = self.clock[self]
            if storage in writes:
                written[self] = self.clock[self]


class Event:
    def __init__(self, gpu, blocking=False):
        self._gpu = gpu
        self._clock = Counter()

    def record(self):
        self._clock = self._gpu.current.clock.copy()

    def synchronize(self):
        self._gpu.refuse_in_a_capture("waiting for an event")
        self._gpu.host.clock |= self._clock

    def query(self):
        """The GPU is mostly behind."""
        if self._gpu.luck.random() < 0.3:
            self._gpu.host.clock |= self._clock
        return not self._clock - self._gpu.host.clock


class Graph:
    def __init__(self, gpu):
        self._gpu = gpu
        self._kernels = []
        self._reads, self._writes = set(), set()
        self._before = {}  # the bytes of what the capture overwrote

    @contextlib.contextmanager
    def capture(self):
        for stream in self._gpu.streams:  # torch synchronises the device first
            self._gpu.host.wait_stream(stream)
        no_host_data = _NoHostData(self._writes)
        with mock.patch.object(self._gpu, "graph", self), torch.random.fork_rng([]), no_host_data:
            yield
        with _disable_current_modes():  # a real capture computes nothing
            for storage in self._writes:
                storage.fill_(255)  # NaN
            while self._before:
                torch.UntypedStorage.copy_(*self._before.popitem())

    def record(self, op, call, reads, writes):
        for storage in writes - self._writes:
            self._before[storage] = storage.clone()
        result = call()
        made = [tensor for tensor in _tensors(result) if tensor.untyped_storage() not in reads]
        if writes:
            self._kernels.append(call)
        elif made:
            self._kernels.append(lambda: torch._foreach_copy_(made, _tensors(call())))
        self._reads |= reads
        self._writes |= writes | _storages(made)
        return result

    def replay(self):
        self._gpu.current.launch("a graph", self._reads, self._writes)
        with _disable_current_modes(), torch.inference_mode():
            for kernel in self._kernels:
                kernel()


class _Gpu(TorchDispatchMode):
    """Sees every kernel, and hands it to the current stream or to the graph being captured."""

    def __init__(self):
        super().__init__()
        self.streams = []
        self.host, self.current = Stream(self), Stream(self)
        self.graph = None
        self.history = weakref.WeakKeyDictionary()  # by storage: each stream's last write and use
        self.luck = random.Random(0)
        self._pinned = weakref.WeakSet()

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.pop("pin_memory", False):
            tensor = op(*args, **kwargs)
            self._pinned.add(tensor.untyped_storage())
            return tensor
        if _needs_the_host(op, args):
            self.refuse_in_a_capture(op)
        call = functools.partial(op, *args, **kwargs)
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return call()
        if op.overloadpacket is aten._fused_adam_:
            _check_fused(*args, lr=kwargs["lr"])
        reads, writes = _storages([args, list(kwargs.values())]), _written(op, args, kwargs)
        if self.graph:
            return self.graph.record(op, call, reads, writes)
        result = call()
        self.current.launch(op, reads, writes | (_storages(result) - reads))
        return result

    def numpy(self, tensor):
        """Counts as the host's write, since what happens to the array cannot be seen."""
        self.refuse_in_a_capture("numpy")
        if tensor.untyped_storage() in self._pinned:
            self.host.launch("the host", set(), _storages(tensor))
        return torch._C.TensorBase.numpy(tensor)

    def refuse_in_a_capture(self, what):
        if self.graph:
            raise NotCapturable(f"{what} needs the host")


class _NoHostData(TorchFunctionMode):
    """What moves data between the host and a GPU, but launches no kernel on a CPU."""

    def __init__(self, on_the_gpu):
        super().__init__()
        self._on_the_gpu = on_the_gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        on_the_host = function in _device_constructors() and kwargs.get("device") is None
        given = (*args, *kwargs.values())
        to_a_device = any(isinstance(value, str | torch.device) for value in given)
        if function is Tensor.to and isinstance(args[-1], torch.device):
            # torch's clipping sends the graph's own results to the device that they are on.
            to_a_device = args[0].untyped_storage() not in self._on_the_gpu
        moves = function in (Tensor.cpu, Tensor.tolist) or (function is Tensor.to and to_a_device)
        if on_the_host or moves:
            raise NotCapturable(f"{function.__name__} needs the host")
        return function(*args, **kwargs)


def _needs_the_host(op, args):
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index.dtype == torch.bool for index in _tensors(args[1]))  # a mask is counted
    reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return op is aten.lift_fresh.default or not reads_values.isdisjoint(op.tags)


def _check_fused(parameters, gradients, means, squares, _, steps, lr):
    """CUDA's kernel walks flat memory, and takes its scalars through float pointers."""
    for tensors in zip(parameters, gradients, means, squares, strict=True):
        layouts = {(t.dtype, t.squeeze().shape, t.squeeze().stride()) for t in tensors}
        assert len(layouts) == 1, f"fused Adam needs one layout, not {layouts}"
    assert {scalar.dtype for scalar in _tensors([steps, lr])} == {torch.float32}


def _written(op, args, kwargs):
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    given |= kwargs
    return _storages([given.get(a.name) for a in op._schema.arguments if a.is_write])


def _storages(value):
    return {tensor.untyped_storage() for tensor in _tensors(value)}


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []
