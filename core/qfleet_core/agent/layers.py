"""The layers that torch does not have."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from qfleet_core.data.spec import Spec
from qfleet_core.kernels.pixels import pixel_kernel
from qfleet_core.kernels.scatter import can_scatter, scatter
from qfleet_core.kernels.sparse_layout import dense_layout


class Input(nn.Module):
    """Observations as the environment gives them -> floats of shape [batch, *self.shape].

    The centre and the scale are buffers, so they are saved and exported with the weights.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, spec: Spec, pool: tuple[int, int], normalize: bool) -> None:
        super().__init__()
        self.spec = spec
        self.shape = spec.input_shape
        self._pool = pool
        if spec.kind == "vector":
            centre, scale = torch.zeros(self.shape), torch.ones(self.shape)
        else:
            channels, height, width = self.shape
            self.shape = (channels, height // pool[0], width // pool[1])
            centre = torch.zeros(*self.shape[1:], channels).permute(2, 0, 1)  # channels last
            scale = torch.tensor(1 / spec.pixel_range)
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)
        self._as_is = len(spec.shape) == 1 and spec.dtype == "float32" and not normalize
        self._bytes = spec.kind != "vector" and spec.dtype == "uint8" and not spec.channels_last

    def forward(self, observations: Tensor) -> Tensor:
        if self._as_is:
            return observations
        if self._bytes and observations.is_cpu and not torch.compiler.is_exporting():
            return self.in_one_pass(observations).permute(0, 3, 1, 2)
        x = self._arrange(observations)
        if x.is_cuda and x.dim() == 4 and torch.is_autocast_enabled(x.device.type):
            # One kernel, straight into the type and the layout that convolutions want.
            out = torch.empty_like(x, dtype=torch.bfloat16, memory_format=torch.channels_last)
            return torch.addcmul(-self.centre * self.scale, x, self.scale, out=out)
        return (x - self.centre) * self.scale

    def _arrange(self, observations: Tensor) -> Tensor:
        if self.spec.channels_last:
            observations = observations.movedim(-1, -3)
        x = observations.reshape(-1, *self.spec.input_shape)
        return x if self._pool == (1, 1) else functional.avg_pool2d(x.float(), self._pool)

    def in_one_pass(self, observations: Tensor, step: float | None = None, zero: int = 0) -> Tensor:
        """Byte images -> [batch, H, W, C]. With a `step`, as the bytes round(x / step) + zero."""
        dtype = torch.uint8 if step else torch.float32
        out = torch.empty(len(observations), *self.shape[1:], self.shape[0], dtype=dtype)
        pixel_kernel(self.spec.input_shape, self._pool)(
            observations.flatten(1).contiguous().numpy(),
            self.centre.permute(1, 2, 0).flatten().numpy(),
            self.scale.item() / (step or 1),
            zero + 0.5 if step else 0.0,
            out.flatten(1).numpy(),
        )
        return out

    def fit(self, observations: Tensor) -> None:
        """Take the background out of images, and standardise features that are no flags."""
        x = self._arrange(observations).float()
        if self.spec.kind == "vector":
            spread = x.std(0, correction=0)
            flag = ((x == 0) | (x == 1)).all(0)
            self.centre.copy_(torch.where(flag, 0, x.mean(0)))
            self.scale.copy_(torch.where(flag | (spread < 1e-6), 1, 1 / spread))
        else:
            self.centre.copy_(x.median(0).values)
            if (span := x.max() - x.min()) > 0:
                self.scale.copy_(4 / span)


class SparseLinear(nn.Linear):
    """For inputs that come from a ReLU and are mostly 0."""

    MAX_OUTPUTS = 1024  # its kernel is unrolled over them

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight = nn.Parameter(self.weight.detach().T.contiguous().T)  # as `scatter` reads
        self._layout = dense_layout(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        if not can_scatter(x):
            return super().forward(x)
        return scatter(x, self.weight.T, self._layout) + self.bias


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise on the weights (Fortunato et al. 2018), drawn for each row."""

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma / math.sqrt(inputs)))
        self.noisy = True

    def forward(self, x: Tensor) -> Tensor:
        mean = super().forward(x)
        if not self.noisy:
            return mean
        spread = functional.linear(x * _noise_like(x), self.weight_sigma, self.bias_sigma)
        return mean + spread * _noise_like(mean)


def _noise_like(x: Tensor) -> Tensor:
    noise = torch.randn_like(x)
    return noise.abs().sqrt().copysign(noise)
