"""From an observation as the environment gives it to a frame, as a run's Spec says."""

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qfleet_core.data.spec import Part, Path, Spec
from qfleet_core.errors import QfleetError


class FrameReader:
    def __init__(self, spec: Spec, space: gymnasium.Space | None) -> None:
        """It takes the `space` only to flatten entries, and to name it in an error."""
        self._spec = spec
        self._spans = spec.spans()
        self._leaves = dict(entries(space)) if space is not None else {}
        elsewhere = {*spec.left_out, *(part.path for part in spec.parts if part.has_images)}
        self._numbers = [item for item in self._leaves.items() if item[0] not in elsewhere]

    def frame(self, observation: Any, legal: np.ndarray | None = None) -> np.ndarray:
        """A copy, since environments reuse their buffers."""
        if not self._spec.packed:
            return self.read(self._spec, observation)
        frame = np.zeros(self._spec.frame_bytes, np.uint8)
        for part, span in zip(self._spec.packed, self._spans, strict=True):
            array: Any = legal if part.kind == "mask" else self.read(part, observation)
            frame[span] = array.reshape(-1).view(np.uint8)
        return frame

    def read(self, part: Part, observation: Any) -> np.ndarray:
        if part.flattened:
            pieces = [self._flatten(*leaf, observation) for leaf in self._numbers]
            array = np.concatenate(pieces, dtype=part.dtype)
        else:
            given = np.asarray(entry_at(part.path, observation))
            array = np.array(given, part.dtype, order="C", ndmin=1)
            if part.dtype == "uint8":
                self._require_exact(part.path, given, array)
        if array.shape != part.frame_shape:
            raise QfleetError(
                f"{name_of(part.path)} has the shape {array.shape}, not {part.frame_shape}."
            )
        if part.dtype != "uint8" and self._spec.packed:  # as bytes, it could not be checked later
            require_finite(array)
        return array

    def _flatten(self, path: Path, space: gymnasium.Space, observation: Any) -> Any:
        given = entry_at(path, observation)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            choices = np.asarray(given)
            sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
            inside = (space.start <= choices) & (choices < space.start + sizes) & (choices % 1 == 0)
            if self._spec.exact and not inside.all():
                raise self._misfit(path, choices[~inside][0])
        elif space.dtype is not None and space.dtype.kind in "biu":
            self._require_exact(path, np.asarray(given), np.asarray(given).astype(space.dtype))
        return spaces.flatten(space, given)

    def _require_exact(self, path: Path, given: np.ndarray, cast: np.ndarray) -> None:
        if self._spec.exact and given.dtype not in (cast.dtype, bool) and (given != cast).any():
            raise self._misfit(path, given.ravel()[(given != cast).argmax()])

    def _misfit(self, path: Path, value: Any) -> QfleetError:
        space = " ".join(str(self._leaves.get(path, "uint8")).split())
        return QfleetError(
            f"{name_of(path)} has the value {value:g}, which its space {space:.200} cannot hold. "
            "Declare a space that can, such as a Box of float32."
        )


def entries(space: gymnasium.Space, path: Path = ()) -> Iterator[tuple[Path, gymnasium.Space]]:
    """The innermost spaces, in the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, entry in inner:
            yield from entries(entry, (*path, key))
    else:
        yield path, space


def entry_at(path: Path, observation: Any) -> Any:
    try:
        for key in path:
            observation = observation[key]
    except LookupError, TypeError:
        raise QfleetError(f"{name_of(path)} is in the space, but is missing.") from None
    return observation


def name_of(path: Path) -> str:
    return f"The observation's entry {'/'.join(map(str, path))!r}" if path else "An observation"


def require_finite(observations: np.ndarray) -> None:
    if observations.dtype != np.uint8 and not np.isfinite(observations).all():
        raise QfleetError("The environment gave an observation that is NaN or infinite.")
