"""Input layers whose scale follows the run, so that learning does not depend on units.

The centre is the warm-up's median for good. A spread only ever widens, so inputs settle.
"""

import torch
from torch import Tensor

from qfleet_core.agent.input_layer import InputLayer
from qfleet_core.data.spec import Part

_TYPICAL = 0.8  # the quantile of a feature's deviations that becomes its spread
_UNSEEN_SCALE = 1e30
_LIMIT = 10.0
_OUTGROWN = 20  # a new scale upsets the policy, so it waits for about a dozen spreads
_OTHER_UNITS = 30  # a row or a column that spreads this much less than its channel


class RunningFeatures(InputLayer):
    """Each feature in its own typical deviations, on a scale that is logarithmic far out.

    So a flag stays a flag, and neither an outlier nor a range that shows late drowns the rest.
    """

    limit: Tensor

    def __init__(self, spec: Part) -> None:
        super().__init__(spec, (1, 1), normalize=True)
        # A feature that has never varied has no spread yet: any change reads as 1 or -1.
        self.register_buffer("limit", torch.ones(self.shape))

    def forward(self, observations: Tensor) -> Tensor:
        x = self._deviations(observations) * self.scale
        return torch.minimum(x.abs().log1p(), self.limit) * x.sign()

    def _deviations(self, observations: Tensor) -> Tensor:
        return (self._arrange(observations) - self.centre).float()

    def fit(self, observations: Tensor) -> None:
        self.centre.copy_(self._arrange(observations).median(0).values)
        self.scale.fill_(_UNSEEN_SCALE)
        self.widen(observations)

    def widen(self, observations: Tensor) -> None:
        sizes = self._deviations(observations).abs()
        varying, beyond = (sizes > 0).sum(0), (sizes * self.scale > _OUTGROWN).sum(0)
        enough = torch.where(self.limit == _LIMIT, 8, 1)
        outgrown = (beyond >= enough) & (beyond > (1 - _TYPICAL) * varying)
        if outgrown.any():
            sizes = sizes[:, outgrown]
            spread = sizes.masked_fill(sizes == 0, torch.nan).nanquantile(_TYPICAL, dim=0)
            self.scale[outgrown] = (torch.e - 1) / spread  # which reads as 1
            self.limit[outgrown] = _LIMIT


class RunningPictures(InputLayer):
    """Less the background, with a scale for each channel.

    Floats may be a table in the shape of a picture, so a row or a column can have its own too.
    """

    spread: Tensor

    def __init__(self, spec: Part, pool: tuple[int, int]) -> None:
        super().__init__(spec, pool, normalize=True)
        self._bytes = spec.dtype == "uint8"
        like = self.centre[:, :1, :1] if self._bytes else self.centre
        self.scale = torch.full_like(like, float(self.scale), dtype=torch.float32)
        self.register_buffer("spread", torch.zeros_like(self.scale))

    def forward(self, observations: Tensor) -> Tensor:
        x = super().forward(observations)
        return x if self._bytes else x.clamp(-_LIMIT, _LIMIT)

    def fit(self, observations: Tensor) -> None:
        self.centre.copy_(self._arrange(observations).median(0).values)
        self.widen(observations)

    def widen(self, observations: Tensor) -> None:
        sizes = (self._arrange(observations) - self.centre).abs().amax(0).float()
        sizes = sizes.amax((1, 2), keepdim=True) if self._bytes else sizes
        seen = torch.maximum(self.spread, sizes, out=self.spread)
        channel = seen.amax((1, 2), keepdim=True)
        line = torch.minimum(seen.amax(1, keepdim=True), seen.amax(2, keepdim=True))
        spread = torch.where((line > 0) & (_OTHER_UNITS * line < channel), line, channel)
        spread = torch.where(spread > 0, spread, seen.max())
        self.scale.copy_(torch.where(spread > 0, 4 / spread, self.scale))
