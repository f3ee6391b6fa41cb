"""Turns a trace into steps: ONNX Runtime's operators on bytes, and torch's kernels for the rest.

Convolutions and large dense layers run in 8 bits. So do the ReLUs, max-pools and sums that follow
a convolution. Any other kernel is repeated in fp32, on the trace's own tensors.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qfleet_actors.int8 import operators
from qfleet_actors.int8.feature_maps import FeatureMap, Layer, Window, Work
from qfleet_actors.int8.rounding import Calibration, Levels, round_weights
from qfleet_actors.int8.trace import PRODUCTS, Kernel, Trace, aten, memory_order, span_of, storage
from qfleet_core.kernels.cpu_graph import repeater

_RELUS = (aten.relu.default, aten.relu_.default)
_MAX_POOL = aten.max_pool2d_with_indices.default
_CHANNELS_LAST = [0, 2, 3, 1]
_SMALLEST_DENSE = (256, 64)  # inputs and outputs. Below that, rounding takes what it saves


class _Bytes(NamedTuple):
    """What stands for one of the trace's tensors."""

    tensor: Tensor
    map: FeatureMap
    levels: Levels


class Lowering:
    def __init__(self, trace: Trace, calibration: Calibration) -> None:
        self._trace, self._calibration = trace, calibration
        self._steps: list[Callable[[], object]] = []
        self._held: dict[int, _Bytes] = {}  # by storage
        self._stale: set[int] = set()  # those of them whose fp32 tensor no step has written
        self._folded: set[Kernel] = set()

    def take_bytes(self, images: Tensor, levels: Levels) -> FeatureMap:
        """The caller will update this map, in place of that input of the trace."""
        return self._hold(images, FeatureMap(*images.shape), levels).map

    def steps(self) -> list[Callable[[], object]]:
        rules: dict[object, Callable[..., object]] = {
            aten.convolution.default: self._convolution,
            aten.addmm.default: self._dense,
            aten.mm.default: lambda kernel, *args: self._dense(kernel, None, *args),
            aten.clone.default: self._clone,
            _MAX_POOL: self._max_pool,
            **dict.fromkeys(_RELUS, self._relu),
            **dict.fromkeys((aten.add.Tensor, aten.add_.Tensor), self._add),
        }
        gains = False
        for kernel in self._trace.kernels:
            if kernel in self._folded:
                continue
            usual = kernel.op in rules and kernel.call.keywords.keys() <= {"memory_format"}
            if usual and rules[kernel.op](kernel, *kernel.call.args):
                gains |= kernel.op in PRODUCTS
                continue
            self._restore(kernel.reads)
            self._steps.append(repeater(kernel.op, kernel.call, kernel.result))
            for place in kernel.writes:
                self._held.pop(place, None)
        if not gains:
            raise NotImplementedError("none of its layers has an 8-bit form")
        self._restore({storage(self._trace.output)})
        return self._steps

    # A rule adds the steps for its kernel, or returns None if it cannot.

    def _convolution(
        self,
        kernel: Kernel,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        transposed: bool,
        _: list[int],
        groups: int,
    ) -> _Bytes | None:
        usual = x.dim() == 4 and groups == 1 and max(dilation) == 1 and not transposed
        if not (usual and self._is_plain(x, weight, bias)):
            return None
        source = self._find(x) or self._quantize(kernel, x)
        bias = torch.zeros(len(weight)) if bias is None else bias
        kernel, weight, bias = self._fold_batch_norm(kernel, weight, bias)
        step, zero = source.levels
        mean_input = x.mean((0, 2, 3)).repeat(weight[0, 0].numel())
        matrix = weight.permute(_CHANNELS_LAST).flatten(1)
        weights = round_weights(matrix, bias, mean_input, step)
        levels = self._levels_after(kernel)
        window = _window(list(weight.shape[2:]), stride, padding, int(zero))
        work = operators.convolution(window, weights, source.levels, levels)
        return self._layer(kernel, work, [source], window, levels)

    def _fold_batch_norm(
        self, kernel: Kernel, weight: Tensor, bias: Tensor
    ) -> tuple[Kernel, Tensor, Tensor]:
        norm = _only_reader(kernel)
        if not norm or norm.op is not aten.native_batch_norm.default:
            return kernel, weight, bias
        x, gain, shift, mean, variance, training, _, eps = norm.call.args
        if training or not self._is_plain(x, gain, shift):
            return kernel, weight, bias
        self._folded.add(norm)
        gain = (1 if gain is None else gain) * (variance + eps).rsqrt()
        bias = (bias - mean) * gain + (0 if shift is None else shift)
        return norm, weight * gain[:, None, None, None], bias

    def _dense(self, kernel: Kernel, bias: Tensor | None, x: Tensor, weight: Tensor) -> bool | None:
        """`weight` is [inputs, outputs]. The result is fp32."""
        large = all(np.greater_equal(weight.shape, _SMALLEST_DENSE))
        # Raw features may each have their own scale, and Q-values differ by very little.
        inner = storage(x) not in self._trace.inputs and kernel.feeds_a_product
        bias = torch.zeros(weight.shape[1]) if bias is None else bias
        if not (large and inner and bias.dim() == 1 and self._is_plain(x, weight, bias)):
            return None
        weights, out = round_weights(weight.T, bias, x.mean(0)), kernel.result.numpy()
        held = self._held.get(storage(x))
        if held and _is_flattened(x, held.tensor):
            product, source, rows = operators.dense(weights, held.levels), held.map, len(x)
            self._steps.append(lambda: np.copyto(out, product(source.values.reshape(rows, -1))))
        else:
            self._restore({storage(x)})
            product, floats = operators.dense(weights, None), x.numpy()
            self._steps.append(lambda: np.copyto(out, product(floats)))
        return True

    def _max_pool(
        self,
        kernel: Kernel,
        x: Tensor,
        size: list[int],
        stride: list[int] | None = None,
        padding: list[int] | None = None,
        *unusual: object,
    ) -> _Bytes | None:
        source, indices = self._find(x), storage(kernel.result[1])
        if not source or unusual or any(indices in reader.reads for reader in kernel.readers):
            return None
        window = _window(size, stride or size, padding or [0], 0)
        work = operators.max_pool(window, x.shape[1])
        return self._layer(kernel, work, [source], window, source.levels)

    def _relu(self, kernel: Kernel, x: Tensor) -> _Bytes | None:
        source = self._find(x)
        if not source or not source.levels.zero:  # then no byte stands for less than 0
            return self._clone(kernel, x)
        return self._layer(kernel, operators.relu(source.levels), [source], Window(), source.levels)

    def _add(self, kernel: Kernel, x: Tensor, y: object) -> _Bytes | None:
        a, b = self._find(x), self._find(y)
        if not (a and b and a.tensor.shape == b.tensor.shape):
            return None
        levels = self._levels_after(kernel)
        work = operators.add(a.levels, b.levels, levels)
        return self._layer(kernel, work, [a, b], Window(), levels)

    def _clone(self, kernel: Kernel, x: Tensor) -> _Bytes | None:
        source = self._find(x)
        return source and self._hold(kernel.result, source.map, source.levels)

    # Between bytes and fp32.

    def _is_plain(self, x: Tensor, *weights: Tensor | None) -> bool:
        """Whether it is in fp32, with weights that are the same for every input."""
        places = {storage(weight) for weight in weights if weight is not None}
        return x.dtype == torch.float32 and not places & self._trace.varying

    def _levels_after(self, kernel: Kernel) -> Levels:
        """No level is spent on what a ReLU or a max-pool is about to discard."""
        while (reader := _only_reader(kernel)) and reader.op in (*_RELUS, _MAX_POOL):
            kernel = reader
        return self._calibration.levels((kernel.position, "result"), kernel.span)

    def _find(self, x: object) -> _Bytes | None:
        if isinstance(x, Tensor) and (held := self._held.get(storage(x))):
            return held if _same_view(held.tensor, x) else None
        return None

    def _hold(self, tensor: Tensor, values: FeatureMap, levels: Levels) -> _Bytes:
        self._stale.add(storage(tensor))
        held = self._held[storage(tensor)] = _Bytes(tensor, values, levels)
        return held

    def _layer(
        self, kernel: Kernel, work: Work, sources: list[_Bytes], window: Window, levels: Levels
    ) -> _Bytes:
        out = FeatureMap(*kernel.tensor.shape)
        self._steps.append(Layer(work, [source.map for source in sources], window, out))
        return self._hold(kernel.tensor, out, levels)

    def _quantize(self, kernel: Kernel, x: Tensor) -> _Bytes:
        self._restore({storage(x)})
        levels = self._calibration.levels((kernel.position, "input"), span_of(x))
        order, out = memory_order(x), FeatureMap(*x.shape)
        floats = x.permute(order).numpy()
        quantize = operators.quantize(levels, order, _CHANNELS_LAST)
        self._steps.append(lambda: out.update(quantize(floats)))
        return _Bytes(x, out, levels)

    def _restore(self, places: set[int]) -> None:
        """Bring these tensors up to date, for a step that reads them in fp32."""
        for place in places & self._stale:
            self._steps.append(_dequantization(self._held[place]))
        self._stale -= places


def _dequantization(held: _Bytes) -> Callable[[], None]:
    order = memory_order(held.tensor)
    floats, source = held.tensor.permute(order).numpy(), held.map
    dequantize = operators.dequantize(held.levels, _CHANNELS_LAST, order)
    return lambda: np.copyto(floats, dequantize(source.values))


def _is_flattened(x: Tensor, images: Tensor) -> bool:
    """Whether `x`, which is a view of the images, has their values in a feature map's order."""
    in_order = images.permute(_CHANNELS_LAST).is_contiguous()
    return in_order and x.is_contiguous() and x.numel() == images.numel()


def _only_reader(kernel: Kernel) -> Kernel | None:
    """The one kernel that uses this one's result, if that takes it as it is."""
    if len(kernel.readers) != 1:
        return None
    x = kernel.readers[0].call.args[0]
    return kernel.readers[0] if isinstance(x, Tensor) and _same_view(x, kernel.tensor) else None


def _same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def _window(size: list[int], stride: list[int], padding: list[int], byte: int) -> Window:
    """torch lets one number stand for both axes."""
    return Window(size[0], size[-1], stride[0], stride[-1], padding[0], padding[-1], byte)
