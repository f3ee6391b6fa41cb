"""The Impala torso (Espeholt et al. 2018), as Beyond the Rainbow uses it (Clark et al. 2025)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_CHANNELS = (16, 32, 32)  # of each stage, at width 1
_SMALLEST_MAP = 4
_FIRST_ITERATIONS = 15


class Impala(nn.Module):
    """Three stages, each a convolution, a max-pool and two residual blocks; then a last max-pool.

    On 84 x 84 images, that last one has the very windows of the paper's adaptive pool to 6 x 6.
    """

    def __init__(self, shape: tuple[int, ...], width: int, spectral_norm: bool) -> None:
        super().__init__()
        channels, sides = shape[0], shape[1:]
        self.layers = nn.Sequential()
        for outputs in (width * count for count in _CHANNELS):
            pool, sides = _halving(sides)
            self.layers.extend([nn.Conv2d(channels, outputs, 3, padding=1), pool])
            self.layers.extend(Residual(outputs, spectral_norm) for _ in range(2))
            channels = outputs
        self.layers.extend([_halving(sides)[0], nn.ReLU()])
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layers(x.contiguous(memory_format=torch.channels_last))
        return x.permute(0, 2, 3, 1)  # the order in memory, so flattening copies nothing


class Residual(nn.Module):
    def __init__(self, channels: int, spectral_norm: bool) -> None:
        super().__init__()
        self.first, self.second = (
            SpectralConv(channels) if spectral_norm else nn.Conv2d(channels, channels, 3, padding=1)
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu_())


class SpectralConv(nn.Conv2d):
    """Its weights are divided by their largest singular value (Miyato et al. 2018).

    Only a pass that learns takes a step of power iteration. The singular vector is a buffer, so
    it travels with the weights to actors, checkpoints and the target network.
    """

    singular_vector: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1)
        self.register_buffer("singular_vector", torch.randn(channels))
        for _ in range(_FIRST_ITERATIONS):
            self._iterate()

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            if self.training and torch.is_grad_enabled():
                self._iterate()
            # A Polyak average of unit vectors is shorter than they are.
            vector = functional.normalize(self.singular_vector.clone(), dim=0)
            weight = self.weight / torch.linalg.vector_norm(self._matrix().T @ vector)
        return functional.conv2d(x, weight, self.bias, padding=1)

    @torch.no_grad()
    def _iterate(self) -> None:
        matrix, vector = self._matrix(), self.singular_vector
        vector.copy_(functional.normalize(matrix @ (matrix.T @ vector), dim=0))

    def _matrix(self) -> Tensor:
        return self.weight.permute(0, 2, 3, 1).flatten(1)


def _halving(sides: tuple[int, ...]) -> tuple[nn.Module, tuple[int, ...]]:
    """A 3 x 3 max-pool of stride 2 along each axis that is long enough, and the sides after it."""
    fitted = [
        (3, 2, 1, half) if (half := (side + 1) // 2) >= _SMALLEST_MAP else (1, 1, 0, side)
        for side in sides
    ]
    kernel, stride, padding, halved = zip(*fitted, strict=True)
    return nn.Identity() if halved == sides else nn.MaxPool2d(kernel, stride, padding), halved
