"""What an environment looks like from outside."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Spec:
    """An observation is `stack` frames. Only Atari stacks; elsewhere it is a single frame."""

    kind: Literal["atari", "image", "vector"]
    shape: tuple[int, ...]  # of an observation
    dtype: Literal["uint8", "float32"]
    actions: int
    first_action: int = 0  # the environment's number for action 0
    stack: int = 1
    channels_last: bool = False
    flattened: bool = False  # by Gymnasium, from a space that is no Box
    pixel_range: float = 1.0

    @property
    def has_images(self) -> bool:
        return self.kind != "vector"

    @property
    def observation_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def frame_bytes(self) -> int:
        return self.observation_bytes // self.stack

    @property
    def row_bytes(self) -> int:
        """The distance between a pixel and the one below it, or 0 if there are no rows."""
        if not self.has_images:
            return 0
        row = self.shape[-2:] if self.channels_last else self.shape[-1:]
        return math.prod(row) * np.dtype(self.dtype).itemsize

    @property
    def input_shape(self) -> tuple[int, ...]:
        """What a torso gets: (features,) or (channels, height, width)."""
        size = math.prod(self.shape)
        if not self.has_images:
            return (size,)
        height, width = self.shape[-3:-1] if self.channels_last else self.shape[-2:]
        return (size // (height * width), height, width)
