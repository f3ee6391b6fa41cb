"""Random shifts of images (Kostrikov et al. 2021).

Without them a small network learns where things stood in its replay, and not how they stand to
one another. Images that stay as they are keep exact places learnable too.
"""

import torch
from torch import Tensor
from torch.nn import functional

from qfleet_core.agent.packed import Inputs


class RandomShift:
    """Shifts this share of each minibatch in place, each image by this chance."""

    def __init__(self, share: float, reach: int, chance: Tensor) -> None:
        self._share, self._reach, self._chance = share, reach, chance

    def __call__(self, x: Tensor | Inputs) -> Tensor | Inputs:
        for part in (x.parts if isinstance(x, Inputs) else [x]) if self._share else ():
            if part.dim() == 4:
                shift_(part[: round(self._share * len(part))], self._chance, self._reach)
        return x


def shift_(x: Tensor, chance: Tensor, reach: int = 1) -> None:
    """By this chance, move each image of [batch, C, H, W] `reach` times by -1, 0 or 1 pixels.

    That is one offset in its pixels' memory. So zeros come in at the top and the bottom, and what
    leaves at one side comes in at the other.
    """
    pixels = x.permute(0, 2, 3, 1)
    batch, _, width, channels = pixels.shape
    chosen = torch.rand(batch, device=x.device) < chance
    down, across = reach + chosen * torch.randint(-1, 2, (reach, 2, batch), device=x.device).sum(0)
    flat, margin = pixels.flatten(1), reach * (width + 1) * channels
    windows = functional.pad(flat, (margin, margin)).unfold(1, flat.shape[1], channels)
    moved = windows[torch.arange(batch, device=x.device), down * width + across]
    pixels.copy_(moved.view_as(pixels))
