"""Optimisers, on torch's functional ones where those compute the same.

The classes in `torch.optim` would not do: their first use imports the compiler for seconds. Its
RMSprop adds epsilon outside the root, which is not the papers' rule.
"""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from qfleet_core.settings.config import Config

_MOMENTUM = 0.9
_ADAMS_RMS = 0.2  # of a step, over the learning rate
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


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
        self._descend(lr, self._parameters, gradients, mean, square, steps)

    def _descend(self, lr: float | Tensor, *columns: list[Tensor]) -> None:
        """The columns are the parameters, their gradients and the slots."""
        parameters, gradients, mean, square, steps = columns
        adam(
            *(parameters, gradients, mean, square, [], steps),
            fused=True,
            lr=lr,
            beta1=_MOMENTUM,
            beta2=0.999,
            eps=self._config.optimizer_eps,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )


class Muon(Adam):
    """Convolutions move along their orthogonalised momentum (Jordan et al. 2024).

    So a small, faint object is learned as soon as a large one. Dense layers keep Adam, as they
    would cost too much on a CPU and gain little.
    """

    def _descend(self, lr: float | Tensor, *columns: list[Tensor]) -> None:
        others = []
        for row in zip(*columns, strict=True):
            weight, gradient, mean, _, steps = row
            if weight.dim() != 4:
                others.append(row)
                continue
            steps += 1
            ahead = gradient.lerp(mean.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
            size = _ADAMS_RMS * max(ahead.shape) ** 0.5  # so that one learning rate serves both
            weight.sub_(orthogonalised(ahead).view(weight.shape) * (lr * size))
        super()._descend(lr, *map(list, zip(*others, strict=True)))


def orthogonalised(x: Tensor) -> Tensor:
    """With its singular values brought near 1, by Newton-Schulz iteration."""
    if len(x) > x.shape[1]:
        return orthogonalised(x.T).T.contiguous()
    a, b, c = _NEWTON_SCHULZ
    x = x / (x.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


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


_KINDS = {
    "sgd": SGD,
    "adam": Adam,
    "muon": Muon,
    "rmsprop": RMSProp,
    "centered_rmsprop": CenteredRMSProp,
}


def make_optimizer(config: Config, network: nn.Module) -> SGD:
    return _KINDS[config.optimizer](config, network)
