"""What an environment looks like from outside. A run stores it, and is read by it for good."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

Path = tuple[str | int, ...]  # to an entry of a Dict or a Tuple


@dataclass(frozen=True)
class Part:
    """An array of `stack` frames, oldest first. A single frame has no axis for them."""

    kind: Literal["atari", "image", "vector", "mask"]
    shape: tuple[int, ...]
    dtype: Literal["uint8", "float32", "float64"]
    _: KW_ONLY
    stack: int = 1
    channels_last: bool = False
    pixel_range: float = 1.0
    flattened: bool = False  # as Gymnasium does it, from the entries that no other part has
    path: Path = ()

    @property
    def has_images(self) -> bool:
        return self.kind in ("atari", "image")

    @property
    def observation_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.stack > 1 else self.shape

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


@dataclass(frozen=True)
class Factors:
    """A MultiDiscrete or MultiBinary space. Its combinations count up with the last fastest."""

    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str

    def table(self) -> np.ndarray:
        """[combinations, *shape]."""
        combinations = np.indices(self.sizes).reshape(len(self.sizes), -1).T + self.starts
        return combinations.reshape(-1, *self.shape).astype(self.dtype)


@dataclass(frozen=True)
class Spec(Part):
    """The observation is one part, or several whose bytes are packed into each frame."""

    actions: int
    _: KW_ONLY
    first_action: int = 0  # the environment's number for action 0
    factors: Factors | None = None
    mask: Literal["observation", "info", "method"] | None = None  # where it comes from
    packed: tuple[Part, ...] = ()  # pictures, then numbers, then the mask
    left_out: tuple[Path, ...] = ()
    exact: bool = False  # a value that its declared type cannot hold is refused, and not cast

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.packed or (self,)

    @property
    def row_bytes(self) -> int:
        return self.packed[0].row_bytes if self.packed else super().row_bytes

    def spans(self) -> list[slice]:
        """Where each part lies in a packed frame."""
        return spans_of(self.packed)

    def action_table(self) -> np.ndarray:
        """Each action as the environment takes it."""
        return self.factors.table() if self.factors else self.first_action + np.arange(self.actions)

    @staticmethod
    def from_json(saved: dict[str, Any]) -> Spec:
        fields = _tuples(saved)
        packed = tuple(Part(**part) for part in fields.get("packed", ()))
        factors = fields.get("factors") and Factors(**fields["factors"])
        return Spec(**fields | {"packed": packed, "factors": factors})


def spans_of(parts: tuple[Part, ...]) -> list[slice]:
    spans, start = [], 0
    for part in parts:
        spans.append(slice(start, start + part.frame_bytes))
        start = aligned(start + part.frame_bytes)
    return spans


def aligned(size: int) -> int:
    """So that bytes can be viewed as floats in place."""
    return -(-size // 8) * 8


def _tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
