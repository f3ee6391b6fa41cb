"""A torso from the user's module, class or function."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from qfleet_core.errors import QfleetError


def user_torso(network: Callable[..., Any], shape: tuple[int, ...]) -> nn.Module:
    return nn.Sequential(_Contiguous(), _build(network, shape))


class _Contiguous(nn.Module):
    """Images arrive channels-last in memory, on which users' `view` calls would fail."""

    def forward(self, x: Tensor) -> Tensor:
        return x.contiguous()


def _build(network: Callable[..., Any], shape: tuple[int, ...]) -> nn.Module:
    if isinstance(network, nn.Module):
        return copy.deepcopy(network)
    parameters = inspect.signature(network).parameters.values()
    wants_shape = any(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in parameters
    )
    torso = network(shape) if wants_shape else network()
    if not isinstance(torso, nn.Module):
        raise QfleetError(f"network must give a torch module, not {type(torso).__name__}.")
    return torso
