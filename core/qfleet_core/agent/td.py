"""Temporal-difference maths, as pure functions.

B is the batch, A the actions and K the atoms. `_tm1` is the time of the action, and `_t` the time
of the bootstrap, n steps later. `discount_t` is gamma ** n, or 0 after a terminal.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    s_tm1: Tensor
    a_tm1: Tensor
    r_t: Tensor
    discount_t: Tensor
    s_t: Tensor
    weight: Tensor  # importance weights, at most 1


def take(values: Tensor, actions: Tensor) -> Tensor:
    """[B, A] -> [B], or [B, A, K] -> [B, K], at each row's action."""
    if values.dim() == 2:
        return values.gather(1, actions[:, None]).squeeze(1)
    return values.gather(1, actions[:, None, None].expand(-1, 1, values.shape[2])).squeeze(1)


def only_legal(values: Tensor, legal: Tensor) -> Tensor:
    """[B, A] or [B, A, K], with the first legal action standing in for each illegal one.

    Unlike -inf, that suits any head: a maximum or an argmax ends at a legal action's values.
    """
    stand_in = take(values, legal.byte().argmax(1))[:, None]
    return torch.where(legal if values.dim() == 2 else legal[:, :, None], values, stand_in)


def q_target(r_t: Tensor, discount_t: Tensor, v_t: Tensor) -> Tensor:
    """y = r + discount * v (Mnih et al. 2015). All are [B]."""
    return torch.addcmul(r_t, discount_t, v_t)


def action_gap(q_tm1: Tensor, a_tm1: Tensor, limit: Any = 1.0) -> Tensor:
    """max Q - Q(a) (Bellemare et al. 2016), up to a limit. [B, A] -> [B]."""
    return (q_tm1.amax(1) - take(q_tm1, a_tm1)).clamp(max=limit)


def log_policy(q: Tensor, temperature: Any, legal: Tensor | None = None) -> Tensor:
    """log softmax(Q / temperature) over the legal actions. All are [B, A]."""
    logits = q / temperature
    if legal is not None:  # with -inf, a last state with no legal action would give NaN
        logits = torch.where(legal, logits, torch.finfo(logits.dtype).min)
    return logits.log_softmax(1)


def soft_value(z_t: Tensor, log_pi_t: Tensor, temperature: Any) -> Tensor:
    """The sum of pi * (z - temperature * log pi) over actions (Vieillard et al. 2020).

    [B, A] -> [B], or [B, A, K] -> [B, K]. `log_pi_t` is [B, A].
    """
    pi = log_pi_t.exp() if z_t.dim() == 2 else log_pi_t.exp()[:, :, None]
    return (pi * z_t - temperature * torch.xlogy(pi, pi)).sum(1)


def munchausen_term(log_pi_tm1: Tensor, a_tm1: Tensor, temperature: Any, limit: Any) -> Tensor:
    """temperature * log pi(a), down to -limit (Vieillard et al. 2020). [B, A] -> [B]."""
    return (temperature * take(log_pi_tm1, a_tm1)).clamp(min=-limit)


def categorical_target(r_t: Tensor, discount_t: Tensor, p_t: Tensor, support: Tensor) -> Tensor:
    """Move the distribution `p_t` [B, K] and project it back on `support` [K].

    Each moved atom shares its mass between its two neighbours (Bellemare et al. 2017, eq. 7).
    """
    spacing = (support[-1] - support[0]) / (len(support) - 1)
    moved = (r_t[:, None] + discount_t[:, None] * support).clamp(support[0], support[-1])
    nearness = (1 - (moved[:, None, :] - support[None, :, None]).abs() / spacing).clamp(min=0)
    return (nearness * p_t[:, None, :]).sum(2)


def categorical_loss(logits_tm1: Tensor, target: Tensor) -> Tensor:
    """KL(target || prediction), [B, K] -> [B]."""
    return (torch.xlogy(target, target) - target * logits_tm1.log_softmax(1)).sum(1)


def gaussian_histogram(y: Tensor, edges: Tensor, sigma: float) -> Tensor:
    """The mass of N(y, sigma) between `edges` [K + 1] (Imani and White 2018). [B] -> [B, K]."""
    cdf = torch.erf((edges - y.clamp(edges[0], edges[-1])[:, None]) / (sigma * 2**0.5))
    return cdf.diff(dim=1).clamp(min=0) / (cdf[:, -1:] - cdf[:, :1])


def even_levels(count: int, device: torch.device) -> Tensor:
    """The middles of `count` equal slices of probability."""
    return (torch.arange(count, device=device) + 0.5) / count


def quantile_loss(z_tm1: Tensor, target: Tensor, levels: Tensor | None = None) -> Tensor:
    """Quantile Huber loss with kappa 1 (Dabney et al. 2018, eq. 10), [B, K] -> [B].

    `levels` [B, K] are those of `z_tm1`. By default they are evenly spaced.
    """
    if levels is None:
        levels = even_levels(z_tm1.shape[1], z_tm1.device)
    predicted, wanted = torch.broadcast_tensors(z_tm1[:, :, None], target[:, None, :])
    tilt = (levels[..., None] - (wanted < predicted).float()).abs()
    huber = torch.nn.functional.huber_loss(predicted, wanted, reduction="none")
    return (tilt * huber).mean(2).sum(1)
