"""Heads turn features into values, and say how those are learned.

A head's outputs are [batch, actions], or [batch, actions, atoms] for a distribution of returns.
`_tm1` is the time of the action and `_t` that of the bootstrap, as in `td`.
"""

import torch
from torch import Tensor
from torch.nn import functional

from qfleet_core.agent import td
from qfleet_core.agent.implicit_quantiles import AtLevels
from qfleet_core.agent.layers import NoisyLinear
from qfleet_core.agent.parts import require_subclass
from qfleet_core.settings.config import Config


class Head(NoisyLinear):
    """One dense layer, which is duelling and noisy if the config says so."""

    def __init__(
        self, config: Config, features: int, actions: int, atoms: int | None = None
    ) -> None:
        super().__init__(features, (actions + config.dueling) * (atoms or 1), config.noise)
        self.actions, self.atoms, self.dueling = actions, atoms, config.dueling
        self._two_streams = config.dueling_streams

    def forward(self, features: Tensor) -> Tensor:
        if not self.dueling:
            return self._by_action(features)
        if self._two_streams:
            first, second = features.chunk(2, dim=-1)
            value, advantages = self._by_action(first)[:, :1], self._by_action(second)[:, 1:]
        else:
            out = self._by_action(features)
            value, advantages = out.split_with_sizes([1, self.actions], dim=1)
        return advantages + (value - advantages.mean(1, keepdim=True))

    def _by_action(self, features: Tensor) -> Tensor:
        out = super().forward(features)
        if out.dim() == 3:  # a row of features for each quantile level
            return out.transpose(1, 2)
        return out.unflatten(1, (-1, self.atoms)) if self.atoms else out

    def q_values(self, outputs: Tensor) -> Tensor:
        """The expected returns: outputs without their axis of atoms."""
        raise NotImplementedError

    def target(self, r_t: Tensor, discount_t: Tensor, out_t: Tensor) -> Tensor:
        """What the action taken should give, from the outputs for one next action."""
        raise NotImplementedError

    def loss(self, out_tm1: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each transition's loss and priority, from the outputs for the action taken."""
        raise NotImplementedError


class ValueHead(Head):
    """Its outputs are returns, in the environment's units.

    With `scale_rewards` its weights and its loss count them in a unit that the learner sets.
    """

    unit: Tensor | None
    unit_is_known: Tensor

    def __init__(
        self, config: Config, features: int, actions: int, atoms: int | None = None
    ) -> None:
        super().__init__(config, features, actions, atoms)
        self.register_buffer("unit", torch.ones(()) if config.scale_rewards else None)
        self.register_buffer("unit_is_known", torch.zeros(()) if config.scale_rewards else None)

    def forward(self, features: Tensor) -> Tensor:
        out = super().forward(features)
        return out if self.unit is None else out * self.unit

    def in_units(self, values: Tensor) -> Tensor:
        return values if self.unit is None else values / self.unit

    def known_unit(self) -> float:
        """0 before the first reward."""
        return 0.0 if self.unit is None else float(self.unit * self.unit_is_known)

    @torch.no_grad()
    def set_unit(self, unit: float) -> None:
        """Q-values stay as they are (van Hasselt et al. 2016), unless no reward has shaped them."""
        assert self.unit is not None
        for parameter in self.parameters(recurse=False) if self.unit_is_known else ():
            parameter.mul_(self.unit / unit)
        self.unit.fill_(unit)
        self.unit_is_known.fill_(1)


class ScalarHead(ValueHead):
    capturable = True

    def __init__(self, config: Config, features: int, actions: int) -> None:
        super().__init__(config, features, actions)
        self._penalty = functional.mse_loss if config.loss == "mse" else functional.huber_loss

    def q_values(self, outputs: Tensor) -> Tensor:
        return outputs

    def target(self, r_t: Tensor, discount_t: Tensor, out_t: Tensor) -> Tensor:
        return td.q_target(r_t, discount_t, out_t)

    def loss(self, out_tm1: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        out_tm1, target = self.in_units(out_tm1), self.in_units(target)
        return self._penalty(out_tm1, target, reduction="none"), (target - out_tm1.detach()).abs()


class CategoricalHead(Head):
    """C51 (Bellemare et al. 2017): logits over fixed returns. The KL loss is the priority."""

    capturable = True
    support: Tensor

    def __init__(self, config: Config, features: int, actions: int) -> None:
        super().__init__(config, features, actions, config.atoms)
        support = torch.linspace(config.v_min, config.v_max, config.atoms)
        self.register_buffer("support", support, persistent=False)

    def q_values(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1)

    def target(self, r_t: Tensor, discount_t: Tensor, out_t: Tensor) -> Tensor:
        return td.categorical_target(r_t, discount_t, out_t.softmax(1), self.support)

    def loss(self, out_tm1: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        losses = td.categorical_loss(out_tm1, target)
        return losses, losses.detach().abs()


class GaussianHistogramHead(Head):
    """HL-Gauss (Farebrother et al. 2024): the mean return, learned as a class among bins.

    The bins widen with the root of the return, so one set serves sparse rewards and dense ones.
    """

    capturable = True
    edges: Tensor
    support: Tensor

    def __init__(self, config: Config, features: int, actions: int) -> None:
        super().__init__(config, features, actions, config.atoms)
        self._knee = max(-config.v_min, config.v_max) / 1000  # below it the bins are even
        low, high = self._squashed(torch.tensor([config.v_min, config.v_max])).tolist()
        edges, width = torch.linspace(low, high, config.atoms + 1), (high - low) / config.atoms
        middles, self._sigma = edges[:-1] + width / 2, 0.75 * width
        returns = self._knee * middles * (middles.abs() + 2)
        # Bins' values at which the blur cancels. Each bootstrap would add a bias again.
        support = torch.linalg.solve(td.gaussian_histogram(middles, edges, self._sigma), returns)
        self.register_buffer("edges", edges, persistent=False)
        self.register_buffer("support", support, persistent=False)
        # Even odds would start every Q-value far above 0.
        self.bias.detach().view(-1, config.atoms).copy_(-(0.7 * middles.abs()).clamp(max=8))

    def _squashed(self, returns: Tensor) -> Tensor:
        return returns.sign() * ((returns.abs() / self._knee + 1).sqrt() - 1)

    def q_values(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1)  # a matrix product might be in bf16

    def target(self, r_t: Tensor, discount_t: Tensor, out_t: Tensor) -> Tensor:
        return td.q_target(r_t, discount_t, self.q_values(out_t))

    def loss(self, out_tm1: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        wanted = td.gaussian_histogram(self._squashed(target), self.edges, self._sigma)
        errors = target - self.q_values(out_tm1.detach())
        return td.categorical_loss(out_tm1, wanted), errors.abs()


class QuantileHead(ValueHead):
    """QR-DQN (Dabney et al. 2018): the returns at fixed levels of probability."""

    capturable = True

    def __init__(self, config: Config, features: int, actions: int) -> None:
        super().__init__(config, features, actions, config.atoms)

    def q_values(self, outputs: Tensor) -> Tensor:
        return outputs.mean(-1)

    def target(self, r_t: Tensor, discount_t: Tensor, out_t: Tensor) -> Tensor:
        return td.q_target(r_t[:, None], discount_t[:, None], out_t)

    def loss(self, out_tm1: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        out_tm1, target = self.in_units(out_tm1), self.in_units(target)
        return td.quantile_loss(out_tm1, target), (target - out_tm1.detach()).mean(1).abs()


class ImplicitQuantileHead(ValueHead):
    """IQN (Dabney et al. 2018): the returns at levels that each pass draws anew.

    An action's outputs are its K returns and then their K levels. So the loss knows the levels of
    the pass that it is given, whichever other passes came between.
    """

    capturable = True

    def forward(self, x: AtLevels) -> Tensor:  # type: ignore[override]
        returns = super().forward(x.features)
        return torch.cat([returns, x.levels[:, None].expand_as(returns)], 2)

    def q_values(self, outputs: Tensor) -> Tensor:
        returns, _ = outputs.chunk(2, dim=-1)
        return returns.mean(-1)

    def target(self, r_t: Tensor, discount_t: Tensor, out_t: Tensor) -> Tensor:
        z_t, _ = out_t.chunk(2, dim=1)
        return td.q_target(r_t[:, None], discount_t[:, None], z_t)

    def loss(self, out_tm1: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The priority is the mean absolute error over all pairs (Clark et al. 2025)."""
        z_tm1, levels = out_tm1.chunk(2, dim=1)
        z_tm1, target = self.in_units(z_tm1), self.in_units(target)
        errors = target[:, None, :] - z_tm1.detach()[:, :, None]
        return td.quantile_loss(z_tm1, target, levels.detach()), errors.abs().mean((1, 2))


_HEADS = {
    "off": ScalarHead,
    "c51": CategoricalHead,
    "hl_gauss": GaussianHistogramHead,
    "quantile": QuantileHead,
    "iqn": ImplicitQuantileHead,
}


def make_head(config: Config, features: int, actions: int) -> Head:
    kind = require_subclass("head", config.head or _HEADS[config.distribution], Head)
    return kind(config, features, actions)
