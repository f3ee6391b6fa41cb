"""The messages between a shard and its clients.

On the wire each is two parts: a msgpack list of its name and fields, then its segment's frames,
which travel apart so that they need no copying. Nothing is pickled.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from qfleet_core.data.spec import Spec
from qfleet_core.data.transitions import ROW, Transitions
from qfleet_core.settings.config import Config

MAX_MESSAGE_BYTES = 2**28  # to a shard, unless one step of an actor takes more
MAX_SAMPLE = 2**16


class Insert(NamedTuple):
    """Actor to shard. The answer is an Ack, once the learner has released the segment."""

    ticket: int
    segment: Transitions
    priorities: np.ndarray | None
    last: bool  # answer at once: the actor is about to leave


class Remind(NamedTuple):
    """Actor to shard: send the Ack for this ticket again, unless you are still holding it."""

    ticket: int


class Ack(NamedTuple):
    ticket: int


class Release(NamedTuple):
    """Learner to shard: acknowledge inserts below this count, and send a Level on reaching it.

    0 asks for a Level at once, and changes nothing.
    """

    limit: int


class Level(NamedTuple):
    inserts: int  # ever
    size: int
    mass: float
    queued: int = 0  # segments that wait for a Release to be stored


class Sample(NamedTuple):
    """Learner to shard. The answer is a Level, then a Drawn."""

    ticket: int
    size: int


class Drawn(NamedTuple):
    ticket: int
    epoch: int  # changes when the shard restarts, and with it what the keys mean
    transitions: Transitions
    keys: np.ndarray
    probabilities: np.ndarray  # within this shard


class Reprioritize(NamedTuple):
    epoch: int
    keys: np.ndarray
    priorities: np.ndarray


Message = Insert | Remind | Ack | Release | Level | Sample | Drawn | Reprioritize
Parts = Sequence[bytes | memoryview]

_KINDS = {kind.__name__: kind for kind in Message.__args__}
_DTYPES = {"keys": "<i8", "priorities": "<f4", "probabilities": "<f8"}


class Malformed(ValueError):
    """Bytes that are no valid message."""


def pack(message: Message) -> Parts:
    fields: list[Any] = [type(message).__name__]
    frames: bytes | memoryview = b""
    value: Any
    for name, value in zip(message._fields, message, strict=True):
        if isinstance(value, Transitions):
            value, frames = value.rows.tobytes(), value.frames
        elif isinstance(value, np.ndarray):
            value = value.astype(_DTYPES[name], copy=False).tobytes()
        fields.append(value)
    return [msgpack.packb(fields), frames]


def unpack(parts: Parts) -> Message:
    try:
        header, frames = parts
        name, *values = msgpack.unpackb(header, max_array_len=16, max_map_len=0)
        kind = _KINDS[name]
        fields = zip(kind.__annotations__.items(), values, strict=True)
        return kind(*(_read(field, type_, value, frames) for (field, type_), value in fields))
    except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
        raise Malformed(f"not a message: {error}") from error


def _read(name: str, type_: Any, value: Any, frames: bytes | memoryview) -> Any:
    if type_ is Transitions:
        return Transitions(np.frombuffer(value, ROW), frames)
    if name in _DTYPES and value is not None:
        value = np.frombuffer(value, _DTYPES[name])
    if not isinstance(value, type_):
        raise TypeError(f"{name} is a {type(value).__name__}")
    return value


def insert_bytes(config: Config, spec: Spec, steps: int) -> int:
    """The most that an actor's segment can take, if each step also starts an episode."""
    frames = 2 * (steps + config.n_step) + spec.stack
    return config.envs_per_actor * frames * (spec.frame_bytes + 32)


def max_request_bytes(config: Config, spec: Spec) -> int:
    return max(MAX_MESSAGE_BYTES, insert_bytes(config, spec, 1))


def check_insert(message: Insert, spec: Spec) -> None:
    """Raise ValueError unless a shard may store this."""
    if not len(message.segment):
        raise ValueError("an empty segment")
    message.segment.check(spec)
    if message.priorities is not None:
        check_priorities(message.priorities, len(message.segment))


def check_priorities(priorities: np.ndarray, count: int) -> None:
    if len(priorities) != count or not ((priorities >= 0) & (priorities < np.inf)).all():
        raise ValueError("priorities must be finite, not negative, and one for each transition")
