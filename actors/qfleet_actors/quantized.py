"""Acting with the convolutions and the first dense layer in 8-bit integers, on ONNX Runtime.

Those layers are nearly all of the work. The rest, and so the Q-values, stay in fp32.
"""

import math
import os
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from qfleet_actors.inference import Inference
from qfleet_core.agent.convolutions import Convolutions, regroup
from qfleet_core.agent.network import QNetwork
from qfleet_core.roles import Weights

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to its makers
import onnxruntime

_HEADROOM = 1.15  # above the largest activation seen
_FADE = 0.9  # of the last range, at each load
_CALIBRATION_STATES = 8


class QuantizedInference(Inference):
    # A load costs about as much as 50 steps.
    steps_between_loads = 2048

    def __init__(self, network: QNetwork) -> None:
        super().__init__(network)
        assert isinstance(network.torso, Convolutions)
        self._convs: list[Any] = list(network.torso.convs)
        plain = len(network.dense) > 0 and type(network.dense[0]) is nn.Linear  # not noisy
        self._dense: Any = network.dense[0] if plain else None
        self._rest = network.dense[int(plain) :]
        self._peaks = np.zeros(len(self._convs))
        self._session: onnxruntime.InferenceSession | None = None
        # Without VNNI, x86 adds pairs of products in 16 bits, which full weights would overflow.
        self._weight_limit = 127 if torch.cpu._is_vnni_supported() else 63

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self._session = None

    @torch.inference_mode()
    def __call__(self, observations: np.ndarray) -> np.ndarray:
        images, layer = torch.from_numpy(observations), self.network.input
        self._session = self._session or self._compile(layer(images[:_CALIBRATION_STATES]))
        pixels = layer.in_one_pass(images, *self._input_levels).numpy().reshape(self._input_shape)
        (features,) = self._session.run(None, {"x": pixels})
        head = self.network.head
        return head.q_values(head(self._rest(torch.from_numpy(features)))).numpy()

    def _compile(self, x: Tensor) -> onnxruntime.InferenceSession:
        graph, layer = _Graph(), self.network.input
        # Levels that fit every possible pixel. The background, at 0, is exact.
        scale, low, high = float(layer.scale), float(layer.centre.min()), float(layer.centre.max())
        step = scale * ((255 + high - low) / 253 if high else 1)
        zero = np.uint8(math.ceil(scale * high / step))
        self._input_levels = (step, int(zero))
        self._input_shape = (-1, *regroup(x, self._convs[0])[0].permute(0, 2, 3, 1).shape[1:])
        graph.add("Transpose", perm=[0, 3, 1, 2])  # the runtime cancels both transposes
        for i, conv in enumerate(self._convs):
            inputs, kernel, _, stride, padding = regroup(x, conv)
            mean_input = inputs.mean((0, 2, 3)).repeat_interleave(kernel[0, 0].numel())
            x = conv(x).relu_()
            self._peaks[i] = max(_FADE * self._peaks[i], float(x.max()), 1e-6)
            out_step = _HEADROOM * self._peaks[i] / 255
            weight, scales, bias = self._quantize(kernel, conv.bias, mean_input)
            graph.add(
                "QLinearConv",
                *(np.float32(step), zero, weight, scales, np.zeros(len(scales), np.int8)),
                # An unsigned result with zero point 0 is the ReLU.
                *(
                    np.float32(out_step),
                    np.uint8(0),
                    np.rint(bias / (step * scales)).astype(np.int32),
                ),
                strides=stride,
                pads=padding * 2,
            )
            step, zero = out_step, np.uint8(0)
        graph.add("Transpose", perm=[0, 2, 3, 1])
        graph.add("Flatten")
        if self._dense is None:
            graph.add("DequantizeLinear", np.float32(step), zero)
        else:
            mean_input = x.mean(0).permute(1, 2, 0).flatten()
            weight, scales, bias = self._quantize(self._dense.weight, self._dense.bias, mean_input)
            graph.add(
                "MatMulIntegerToFloat",
                *(weight.T, np.float32(step), scales, zero, np.zeros(len(scales), np.int8), bias),
                domain="com.microsoft",
            )
        return graph.session(["batch", *self._input_shape[1:]])

    def _quantize(self, full: Tensor, bias: Any, mean_input: Tensor) -> tuple[np.ndarray, ...]:
        """Integer weights, each output's scale, and a bias that undoes the mean rounding error."""
        weight = full.flatten(1)
        low, high = weight.amin(1), weight.amax(1)
        scales = torch.maximum(-low, high).clamp(min=1e-6) / self._weight_limit
        rounded = (weight / scales[:, None]).round_()
        bias = bias + weight @ mean_input - scales * (rounded @ mean_input)
        integers = rounded.to(torch.int8).reshape(full.shape)
        return integers.numpy(), scales.numpy(), bias.numpy()


class _Graph:
    """A chain of ONNX operators from `x`, each taking the one before and some constants."""

    def __init__(self) -> None:
        self._nodes: list = []
        self._constants: list = []
        self._last = "x"

    def add(self, operator: str, *constants: object, **attributes: Any) -> None:
        output = f"{operator}{len(self._nodes)}"
        names = [f"{output}.{i}" for i in range(len(constants))]
        self._constants += map(numpy_helper.from_array, map(np.asarray, constants), names)
        self._nodes.append(helper.make_node(operator, [self._last, *names], [output], **attributes))
        self._last = output

    def session(self, shape: list) -> onnxruntime.InferenceSession:
        graph = helper.make_graph(
            self._nodes,
            "torso",
            [helper.make_tensor_value_info("x", TensorProto.UINT8, shape)],
            [helper.make_tensor_value_info(self._last, TensorProto.FLOAT, ["batch", "features"])],
            self._constants,
        )
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
