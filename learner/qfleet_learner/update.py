"""One step of deep Q-learning. Every variant and every device runs this."""

import copy
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from qfleet_core.agent import td
from qfleet_core.agent.network import QNetwork
from qfleet_core.data.spec import Spec
from qfleet_core.settings.config import SPARSE_NETWORKS, Config
from qfleet_learner.optimizers import make_optimizer
from qfleet_learner.shift import shift_


class DQN:
    def __init__(self, config: Config, spec: Spec, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.online = QNetwork(config, spec).to(device)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.optimizer = make_optimizer(config, self.online.train())
        self._precision: AbstractContextManager = nullcontext()
        if _use_bf16(config, spec):
            self._precision = torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
        self._ramp = torch.ones((), device=device)  # a tensor, so that a captured graph follows
        self._online_state = list(self.online.state_dict().values())
        self._target_state = list(self.target.state_dict().values())

    def update(self, batch: td.Batch) -> tuple[Tensor, Tensor]:
        """Returns the loss and the new priorities. Nothing here waits for the device."""
        with self._precision:
            losses, priorities = self.losses(batch)
        loss = (losses * batch.weight).mean()
        loss.backward()
        self.optimizer.step()
        if self.config.target == "polyak":
            self._move_target(self.config.tau)
        return loss.detach(), priorities.detach()

    def losses(self, batch: td.Batch) -> tuple[Tensor, Tensor]:
        """Each transition's loss and priority."""
        config, online = self.config, self.online
        target = online if config.target == "off" else self.target
        if callable(config.loss):
            return config.loss(batch, online, target)

        x_tm1, x_t = online.input(batch.s_tm1), online.input(batch.s_t)
        if config.shift_share:
            shift_(x_tm1[: round(config.shift_share * len(x_tm1))], chance=self._ramp)
        with torch.no_grad():
            out_t = target.outputs(x_t)
            q_t = online.expectation(online.outputs(x_t) if config.double else out_t)
            best_t = td.take(out_t, q_t.argmax(1))
        out_tm1 = online.outputs(x_tm1)
        taken_tm1 = td.take(out_tm1, batch.a_tm1)

        if config.distribution == "c51":
            y = td.categorical_target(
                batch.r_t, batch.discount_t, best_t.softmax(1), online.support
            )
            losses = td.categorical_loss(taken_tm1, y)
            return losses, losses.detach().abs()
        if config.distribution == "quantile":
            y = td.q_target(batch.r_t[:, None], batch.discount_t[:, None], best_t)
            return td.quantile_loss(taken_tm1, y), (y - taken_tm1.detach()).mean(1).abs()
        y = td.q_target(batch.r_t, batch.discount_t, best_t)
        if config.advantage_learning:
            gap = td.action_gap(out_tm1.detach(), batch.a_tm1)
            y -= self._ramp * config.advantage_learning * gap
        penalty = functional.huber_loss if config.loss == "huber" else functional.mse_loss
        return penalty(taken_tm1, y, reduction="none"), (y - taken_tm1.detach()).abs()

    def set_ramp(self, updates: int) -> None:
        if (length := self.config.ramp_updates) and updates <= length:
            self._ramp.fill_((updates / length) ** 2)

    def after_update(self, updates: int) -> None:
        self.set_ramp(updates)
        if self.config.target == "hard" and updates % self.config.target_every == 0:
            self.sync_target()

    def sync_target(self) -> None:
        torch._foreach_copy_(self._target_state, self._online_state)

    def _move_target(self, tau: float) -> None:
        for follower, leader in zip(self._target_state, self._online_state, strict=True):
            if follower.is_floating_point():
                follower.lerp_(leader, tau)
            else:
                follower.copy_(leader)

    def state(self) -> dict[str, Tensor]:
        """Every tensor that an update reads or changes. These are the tensors, not copies."""
        groups = {
            "online": self.online.state_dict(),
            "target": self.target.state_dict(),
            "optimizer": self.optimizer.state(),
        }
        return {
            f"{group}.{name}": t for group, state in groups.items() for name, t in state.items()
        }


def _use_bf16(config: Config, spec: Spec) -> bool:
    if config.precision != "auto":
        return config.precision == "bf16"
    if spec.kind == "vector":
        return False  # too small to gain, and features would lose digits
    if config.device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return config.network not in SPARSE_NETWORKS and torch.cpu._is_avx512_bf16_supported()
