"""Deciding how a new run reads its observations: what is a picture, and what is left out."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from qfleet_actors.envs.observations import entries, entry_at, name_of
from qfleet_core.data.spec import Part, Path, Spec, aligned, spans_of
from qfleet_core.errors import QfleetError

MAX_OBSERVATION_BYTES = 2**22
# On tiny grids dense layers learn sooner. Small arrays of floats are mostly tables.
_MAX_GRID_VALUES = 4096
_MIN_PICTURE_SIDE = {"uint8": 8, "float32": 32}

# `auto` finds pictures. A torso that was asked for gets every array of a picture's shape: a
# built-in one `anywhere`, and a user's own only the `whole` observation.
Pictures = Literal["auto", "anywhere", "whole"]


def lay_out(
    space: gymnasium.Space,
    observation: Any,
    pictures: Pictures,
    *,
    stack: int,
    precise: bool,
    **fields: Any,
) -> Spec:
    """`precise` keeps numbers as float64, and `fields` are those of the actions and the mask."""
    left_out = tuple(_texts(space, observation))
    leaves = [(path, leaf) for path, leaf in entries(space) if path not in left_out]
    if not leaves:
        raise QfleetError("The observations hold nothing but text. Encode it with a wrapper.")
    parts = [part for path, leaf in leaves if (part := _picture(path, leaf, pictures))]
    numbers = [leaf for path, leaf in leaves if all(path != part.path for part in parts)]
    parts.sort(key=lambda part: -part.frame_bytes)  # key frames follow the first one's rows
    floats: Any = "float64" if precise else "float32"
    if numbers and isinstance(space, spaces.Box):
        parts.append(_array((), space, floats))
    elif numbers:
        size = sum(int(spaces.flatdim(leaf)) for leaf in numbers)
        parts.append(Part("vector", (size,), floats, flattened=True))
    if fields["mask"]:
        parts.append(Part("mask", (fields["actions"],), "uint8"))

    whole = parts[0]
    if len(parts) > 1:
        whole = Part(whole.kind, (aligned(spans_of(tuple(parts))[-1].stop),), "uint8")
        fields["packed"] = tuple(_stacked(part, stack) for part in parts)
    spec = Spec(**vars(_stacked(whole, stack)), left_out=left_out, exact=True, **fields)
    if spec.observation_bytes > MAX_OBSERVATION_BYTES:
        raise QfleetError(
            f"An observation takes {spec.observation_bytes:,} bytes, and the limit is "
            f"{MAX_OBSERVATION_BYTES:,}. Shrink it with a wrapper."
        )
    return spec


def needs_float64(numbers: np.ndarray) -> bool:
    """Whether float32 would blur a feature of [observations, features], as it does a timestamp."""
    with np.errstate(over="ignore"):
        blur = np.abs(numbers - numbers.astype(np.float32)).max(0)
    spread = np.ptp(numbers, axis=0)
    return bool(np.where(spread > 0, blur > 1e-3 * spread, blur >= 1).any())


def _texts(space: gymnasium.Space, observation: Any) -> Iterator[Path]:
    for path, leaf in entries(space):
        if isinstance(leaf, spaces.Text) or isinstance(entry_at(path, observation), str):
            yield path
        elif type(leaf).is_np_flattenable is spaces.Space.is_np_flattenable or (
            not leaf.is_np_flattenable
        ):
            raise QfleetError(
                f"{name_of(path)} needs a fixed size, which {leaf} does not have. "
                "Pad it into a Box with a wrapper."
            )


def _picture(path: Path, space: gymnasium.Space, pictures: Pictures) -> Part | None:
    if not isinstance(space, spaces.Box) or (path and pictures == "whole"):
        return None
    part = as_picture(_array(path, space, "float32"))
    if part and pictures == "auto" and math.prod(part.shape) <= _MAX_GRID_VALUES:
        return part if min(part.input_shape[1:]) >= _MIN_PICTURE_SIDE[part.dtype] else None
    return part


def as_picture(part: Part) -> Part | None:
    """None unless it has a picture's shape. A few rows, such as stacked vectors, are a table."""
    shape = part.frame_shape
    channels_last = len(shape) >= 3 and shape[-1] <= min(shape[-3:-1]) and shape[-1] != shape[-2]
    sides = shape[-3:-1] if channels_last else shape[-2:]
    if len(shape) < 2 or min(sides) < (5 if len(shape) > 2 else 8):
        return None
    return dataclasses.replace(part, kind="image", channels_last=channels_last)


def _array(path: Path, space: spaces.Box, floats: Any) -> Part:
    dtype: Any = "uint8" if space.dtype in (np.uint8, np.bool_) else floats
    peak = max(abs(float(space.low.min())), abs(float(space.high.max())))
    shape = tuple(map(int, space.shape)) or (1,)
    return Part("vector", shape, dtype, pixel_range=peak if 0 < peak < 2**16 else 1.0, path=path)


def _stacked(part: Part, stack: int) -> Part:
    return dataclasses.replace(part, shape=(stack, *part.shape), stack=stack) if stack > 1 else part
