"""The input layer: pooling, centring and scaling."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from qfleet_core.data.spec import Part
from qfleet_core.kernels.pixels import pixel_kernel


class InputLayer(nn.Module):
    """Observations as the environment gives them -> floats of shape [batch, *self.shape].

    The centre and the scale are buffers, so they are saved and exported with the weights.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, spec: Part, pool: tuple[int, int], normalize: bool) -> None:
        super().__init__()
        self.spec = spec
        self.shape = spec.input_shape
        # Without images, torch's overhead outweighs a CPU's arithmetic, and a graph saves it.
        self.overhead_bound = not spec.has_images
        self._pool = pool
        if not spec.has_images:
            precise = spec.dtype == "float64"
            centre = torch.zeros(self.shape, dtype=torch.float64 if precise else torch.float32)
            scale = torch.ones(self.shape)
        else:
            channels, height, width = self.shape
            self.shape = (channels, height // pool[0], width // pool[1])
            centre = torch.zeros(*self.shape[1:], channels).permute(2, 0, 1)  # channels last
            scale = torch.tensor(1 / spec.pixel_range)
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)
        self._as_is = len(spec.shape) == 1 and spec.dtype == "float32" and not normalize
        self.reads_bytes = spec.has_images and spec.dtype == "uint8" and not spec.channels_last

    def forward(self, observations: Tensor) -> Tensor:
        if self._as_is:
            return observations
        if self.reads_bytes and observations.is_cpu and not torch.compiler.is_exporting():
            return self.in_one_pass(observations).permute(0, 3, 1, 2)
        x = self._arrange(observations)
        if x.is_cuda and x.dim() == 4 and torch.is_autocast_enabled(x.device.type):
            # One kernel, straight into the type and the layout that convolutions want.
            out = torch.empty_like(x, dtype=torch.bfloat16, memory_format=torch.channels_last)
            return torch.addcmul(-self.centre * self.scale, x, self.scale, out=out)
        return (x - self.centre).float() * self.scale

    def blank(self, batch: int) -> Tensor:
        """Outputs of the right shape, which take no kernel to make."""
        return torch.zeros(batch, *self.shape)

    def _arrange(self, observations: Tensor) -> Tensor:
        if self.spec.channels_last:
            observations = observations.movedim(-1, -3)
        x = observations.reshape(-1, *self.spec.input_shape)
        return x if self._pool == (1, 1) else functional.avg_pool2d(x.float(), self._pool)

    def in_one_pass(self, observations: Tensor, step: float | None = None, zero: int = 0) -> Tensor:
        """Byte images -> [batch, H, W, C]. With a `step`, as the bytes round(x / step) + zero."""
        dtype = torch.uint8 if step else torch.float32
        out = torch.empty(len(observations), *self.shape[1:], self.shape[0], dtype=dtype)
        uniform = self.scale.numel() == 1
        pixel_kernel(self.spec.input_shape, self._pool)(
            observations.flatten(1).contiguous().numpy(),
            self.centre.permute(1, 2, 0).flatten().numpy(),
            (self.scale.item() if uniform else 1.0) / (step or 1),
            zero + 0.5 if step else 0.0,
            out.flatten(1).numpy(),
        )
        return out if uniform else out.mul_(self.scale.flatten())

    def fit(self, observations: Tensor) -> None:
        """Take the background out of images, and standardise features that are no flags."""
        x = self._arrange(observations).to(self.centre.dtype)
        if not self.spec.has_images:
            spread = x.std(0, correction=0)
            flag = ((x == 0) | (x == 1)).all(0)
            self.centre.copy_(torch.where(flag, 0, x.mean(0)))
            self.scale.copy_(torch.where(flag | (spread < 1e-6), 1, 1 / spread))
        else:
            self.centre.copy_(x.median(0).values)
            if (span := x.max() - x.min()) > 0:
                self.scale.copy_(4 / span)

    def widen(self, observations: Tensor) -> None:
        """Take in states from later in the run. This layer stays as the warm-up left it."""
