"""A network with its present weights, compiled for batches of one size."""

from collections.abc import Callable

import torch
from torch import Tensor

from qfleet_actors.int8.lowering import Lowering
from qfleet_actors.int8.pixel_input import PixelInput
from qfleet_actors.int8.rounding import Calibration
from qfleet_actors.int8.trace import Trace
from qfleet_core.agent.input_layer import InputLayer
from qfleet_core.agent.network import QNetwork
from qfleet_core.agent.packed import Inputs


class Program:
    """It holds the Q-values of the latest batch. Those of the first are in fp32."""

    def __init__(self, network: QNetwork, observations: Tensor, calibration: Calibration) -> None:
        layer = network.input
        x = layer(observations.clone())  # it may hand back what it is given
        inputs = _tensors_of(x)
        trace = Trace(lambda: network.q_values(x), inputs)
        self.q_values = trace.output
        lowering = Lowering(trace, calibration)
        self._feed: Callable[[Tensor], object]
        if isinstance(layer, InputLayer) and layer.reads_bytes and layer.scale.numel() == 1:
            pixels = PixelInput(layer)
            image = lowering.take_bytes(inputs[0], pixels.levels)
            self._feed = lambda o: image.update(pixels(o))
        else:
            self._feed = lambda o: torch._foreach_copy_(inputs, _tensors_of(layer(o)))
        self._steps = lowering.steps()

    def run(self, observations: Tensor) -> None:
        self._feed(observations)
        for step in self._steps:
            step()


def _tensors_of(x: Tensor | Inputs) -> list[Tensor]:
    return [x] if isinstance(x, Tensor) else [t for t in (*x.parts, x.legal) if t is not None]
