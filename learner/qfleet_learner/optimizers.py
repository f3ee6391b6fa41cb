"""Optimisers, on torch's functional ones where those compute the same.

The classes in `torch.optim` would not do: their first use imports the compiler for seconds. Its
RMSprop adds epsilon outside the root, which is not the papers' rule.
"""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from qfleet_core.settings.config import Config


class SGD:
    slots: tuple[str, ...] = ()  # what is remembered for each parameter

    def __init__(self, config: Config, network: nn.Module) -> None:
        self._config = config
        self._named = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._parameters: list[Tensor] = list(self._named.values())
        self._memory = {
            slot: [
                p.new_zeros(()) if slot == "steps" else torch.zeros_like(p)
                for p in self._parameters
            ]
            for slot in self.slots
        }

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients and clear them."""
        if limit := self._config.max_grad_norm:
            nn.utils.clip_grad_norm_(self._parameters, limit, foreach=True)
        self._apply([torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters])
        for parameter in self._parameters:
            parameter.grad = None

    def _apply(self, gradients: list[Tensor]) -> None:
        sgd(
            self._parameters,
            gradients,
            [],
            foreach=True,
            lr=self._config.lr,
            nesterov=False,
            maximize=False,
            weight_decay=0,
            momentum=0,
            dampening=0,
        )

    def state(self) -> dict[str, Tensor]:
        return {
            f"{slot}.{name}": tensor
            for slot, tensors in self._memory.items()
            for name, tensor in zip(self._named, tensors, strict=True)
        }


class Adam(SGD):
    slots = ("mean", "square", "steps")

    def _apply(self, gradients: list[Tensor]) -> None:
        mean, square, steps = self._memory.values()
        lr: float | Tensor = self._config.lr
        if period := self._config.lr_decay_updates:
            lr = lr * (1 + steps[0] / period).rsqrt()  # a tensor, so that a captured graph follows
        adam(
            *(self._parameters, gradients, mean, square, [], steps),
            fused=True,
            lr=lr,
            beta1=0.9,
            beta2=0.999,
            eps=self._config.optimizer_eps,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )


class RMSProp(SGD):
    """Divides by sqrt(E[g^2] + eps)."""

    slots: tuple[str, ...] = ("square",)

    def _apply(self, gradients: list[Tensor]) -> None:
        decay = self._config.rmsprop_decay
        torch._foreach_mul_(self._memory["square"], decay)
        torch._foreach_addcmul_(self._memory["square"], gradients, gradients, 1 - decay)
        spread = self._variance(gradients)
        torch._foreach_sqrt_(spread)
        torch._foreach_addcdiv_(self._parameters, gradients, spread, -self._config.lr)

    def _variance(self, gradients: list[Tensor]) -> list[Tensor]:
        return list(torch._foreach_add(self._memory["square"], self._config.optimizer_eps))


class CenteredRMSProp(RMSProp):
    """Divides by sqrt(E[g^2] - E[g]^2 + eps)."""

    slots = ("square", "mean")

    def _variance(self, gradients: list[Tensor]) -> list[Tensor]:
        mean = self._memory["mean"]
        torch._foreach_lerp_(mean, gradients, 1 - self._config.rmsprop_decay)
        variance = super()._variance(gradients)
        torch._foreach_addcmul_(variance, mean, mean, -1)
        torch._foreach_clamp_min_(variance, self._config.optimizer_eps)  # against rounding
        return variance


def make_optimizer(config: Config, network: nn.Module) -> SGD:
    kinds = {"sgd": SGD, "adam": Adam, "rmsprop": RMSProp, "centered_rmsprop": CenteredRMSProp}
    return kinds[config.optimizer](config, network)
