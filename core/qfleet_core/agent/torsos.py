"""Torsos turn an observation into features. The built-in ones fit themselves to any image.

Each says here what the rest must know of it. Planning reads that, and does not import torch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from qfleet_core.agent.parts import is_capturable
from qfleet_core.settings.config import Config

if TYPE_CHECKING:
    from torch import nn

Shape = tuple[int, ...]


class Torso:
    """The plain one passes the observation on to the hidden layers."""

    needs_images = False
    capturable = True
    threaded = True  # on a CPU it gains from more threads
    bf16_on_cpu = True  # it gains from bf16, on a processor that has that
    sparse_features = False  # most of its outputs are 0
    quantizable = False  # actors may run it in 8 bits, if it is large enough

    def pooling(self, shape: Shape) -> tuple[int, int]:
        """How many pixels, down and across, the input layer averages."""
        return 1, 1

    def build(self, shape: Shape) -> nn.Module:
        from torch import nn

        return nn.Identity()


@dataclass(frozen=True)
class ImageTorso(Torso):
    side: int  # larger images are averaged down to about this

    needs_images = quantizable = True

    def pooling(self, shape: Shape) -> tuple[int, int]:
        return max(1, round(shape[1] / self.side)), max(1, round(shape[2] / self.side))


@dataclass(frozen=True)
class ConvTorso(ImageTorso):
    layers: tuple[tuple[int, int, int], ...]  # channels, kernel, stride
    smallest_map: int = 7

    def build(self, shape: Shape) -> nn.Module:
        from qfleet_core.agent.convolutions import Convolutions

        return Convolutions(shape, self.layers, self.smallest_map)


class _Sparse(Torso):
    """On a CPU it runs our own kernels, which are fp32 and take one thread."""

    threaded = bf16_on_cpu = quantizable = False
    sparse_features = True


class SparseTorso(_Sparse, ConvTorso):
    def build(self, shape: Shape) -> nn.Module:
        from qfleet_core.agent.convolutions import SparseConvolutions

        return SparseConvolutions(shape, self.layers, self.smallest_map)


@dataclass(frozen=True)
class PooledTorso(_Sparse, ImageTorso):
    widths: tuple[int, ...]

    def build(self, shape: Shape) -> nn.Module:
        from qfleet_core.agent.convolutions import PooledConvolutions

        return PooledConvolutions(shape, self.widths)


@dataclass(frozen=True)
class ImpalaTorso(ImageTorso):
    width: int = 1
    spectral_norm: bool = False

    def build(self, shape: Shape) -> nn.Module:
        from qfleet_core.agent.impala import Impala

        return Impala(shape, self.width, self.spectral_norm)


class UserTorso(Torso):
    quantizable = True

    def __init__(self, code: Callable[..., Any]) -> None:
        self._code = code
        self.capturable = is_capturable(code)

    def build(self, shape: Shape) -> nn.Module:
        from qfleet_core.agent.user_torso import user_torso

        return user_torso(self._code, shape)


TORSOS = {
    "mlp": Torso(),
    "sparse": SparseTorso(42, ((16, 4, 2), (32, 4, 2), (64, 3, 2)), smallest_map=4),
    "sparse_wide": SparseTorso(42, ((32, 4, 2), (48, 4, 2), (96, 3, 2)), smallest_map=4),
    "sparse_pool": PooledTorso(42, (16, 32, 64)),
    "sparse_grid": SparseTorso(42, ((16, 3, 1),), smallest_map=4),
    "small": ConvTorso(42, ((16, 4, 2), (32, 4, 2))),
    "dqn2013": ConvTorso(84, ((16, 8, 4), (32, 4, 2))),
    "nature": ConvTorso(84, ((32, 8, 4), (64, 4, 2), (64, 3, 1))),
    "impala": ImpalaTorso(84),
}


def torso_of(config: Config) -> Torso:
    if not isinstance(config.network, str):
        return UserTorso(config.network)
    torso = TORSOS[config.network]
    if isinstance(torso, ImpalaTorso):
        return replace(torso, width=config.impala_width, spectral_norm=config.spectral_norm)
    return torso
