"""The front of a network whose observations have several parts: pictures, numbers and a mask."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qfleet_core.agent.input_layer import InputLayer
from qfleet_core.agent.torsos import Torso
from qfleet_core.data.spec import Part, Spec


class Inputs(NamedTuple):
    """What the input layer gives for packed observations."""

    parts: list[Tensor]  # each as an input layer of its own gives it
    legal: Tensor | None  # [batch, actions]


class PackedInput(nn.Module):
    reads_bytes = False

    def __init__(self, spec: Spec, make_layer: Callable[[Part], InputLayer]) -> None:
        super().__init__()
        self.spec = spec
        self.overhead_bound = not spec.has_images
        self.layers: Any = nn.ModuleList(make_layer(p) for p in spec.packed if p.kind != "mask")

    def forward(self, observations: Tensor) -> Inputs:
        return self.of_parts(self._unpack(observations))

    def of_parts(self, parts: Sequence[Tensor]) -> Inputs:
        legal = None
        if self.spec.mask:
            legal = parts[-1].flatten(1)[:, -self.spec.actions :] != 0  # the newest frame's
        return Inputs([layer(x) for layer, x in zip(self.layers, parts, strict=False)], legal)

    def blank(self, batch: int) -> Inputs:
        legal = torch.ones(batch, self.spec.actions, dtype=torch.bool) if self.spec.mask else None
        return Inputs([layer.blank(batch) for layer in self.layers], legal)

    def _unpack(self, observations: Tensor) -> list[Tensor]:
        return [
            observations[..., span].view(getattr(torch, part.dtype)).unflatten(-1, part.frame_shape)
            for part, span in zip(self.spec.packed, self.spec.spans(), strict=True)
        ]

    def fit(self, observations: Tensor) -> None:
        for layer, part in zip(self.layers, self._unpack(observations), strict=False):
            layer.fit(part)

    def widen(self, observations: Tensor) -> None:
        for layer, part in zip(self.layers, self._unpack(observations), strict=False):
            layer.widen(part)


class JoinedTorsos(nn.Module):
    """A torso for each picture, or else one for the numbers. The rest joins their features."""

    def __init__(self, torso: Torso, inputs: PackedInput) -> None:
        super().__init__()
        self.torsos = nn.ModuleList(
            (torso if layer.spec.has_images == inputs.spec.has_images else Torso()).build(
                layer.shape
            )
            for layer in inputs.layers
        )

    def forward(self, x: Inputs) -> Tensor:
        features = [torso(p).flatten(1) for torso, p in zip(self.torsos, x.parts, strict=True)]
        if x.legal is not None:  # what may be done says much about a state's value
            features.append(x.legal.to(features[0].dtype))
        return torch.cat(features, 1)
