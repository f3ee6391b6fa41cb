"""One step of deep Q-learning. Every agent runs this, on every device."""

import torch
from torch import Tensor

from qfleet_core.agent import td
from qfleet_core.agent.network import QNetwork, as_arrays
from qfleet_core.agent.parts import is_capturable
from qfleet_core.agent.target_rules import make_target_rule
from qfleet_core.data.spec import Spec
from qfleet_core.roles import AVERAGE, Weights
from qfleet_core.settings.config import Config
from qfleet_learner.anchor import Anchor
from qfleet_learner.optimizers import make_optimizer
from qfleet_learner.overlap import overlap
from qfleet_learner.precision import arithmetic
from qfleet_learner.shift import RandomShift
from qfleet_learner.target_network import make_target
from qfleet_learner.weight_average import WeightAverage


class TDLoss:
    def __init__(
        self, config: Config, ramp: Tensor, unit: Tensor | None = None, anchor: Anchor | None = None
    ) -> None:
        self._anchor = anchor
        self._augment = RandomShift(config.shift_share, config.shift_pixels, ramp)
        self._rule = make_target_rule(config, ramp, unit)
        self._start = overlap(config)
        self.capturable = is_capturable(self._rule)

    def __call__(
        self, batch: td.Batch, online: QNetwork, target: QNetwork
    ) -> tuple[Tensor, Tensor]:
        """Each transition's loss and priority. A user's own loss takes this one's place."""
        out_t = self._start(lambda: self._bootstrap(batch.s_t, online, target))
        x_tm1 = self._augment(online.input(batch.s_tm1))
        out_tm1 = online.outputs(x_tm1)
        with torch.no_grad():
            r_t = self._rule.shaped_reward(batch, x_tm1, out_tm1, online)
            y = online.head.target(r_t, batch.discount_t, out_t())
            y = self._rule.adjust(y, out_tm1, batch.a_tm1)
        losses, priorities = online.head.loss(td.take(out_tm1, batch.a_tm1), y)
        if self._anchor:
            losses = losses + self._anchor.loss(x_tm1, out_tm1, online)
        return losses, priorities

    @torch.no_grad()
    def _bootstrap(self, s_t: Tensor, online: QNetwork, target: QNetwork) -> Tensor:
        return self._rule.bootstrap(online.input(s_t), online, target)


class DQN:
    def __init__(self, config: Config, spec: Spec, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.online = QNetwork(config, spec).to(device)
        self.target = make_target(config, self.online)
        span = config.average_updates
        self.average = WeightAverage(self.online, span) if span else None
        self.optimizer = make_optimizer(config, self.online.train())
        self._ramp = torch.ones((), device=device)  # a tensor, so that a captured graph follows
        unit = getattr(self.online.head, "unit", None) if config.scale_rewards else None
        self._anchor = Anchor(config, self.online) if config.anchor else None
        own = config.loss if callable(config.loss) else None
        self.loss = own if own is not None else TDLoss(config, self._ramp, unit, self._anchor)
        self.capturable = self.online.capturable and is_capturable(self.loss)
        self._precision = arithmetic(config, spec, device)

    def update(self, batch: td.Batch) -> tuple[Tensor, Tensor]:
        """Returns the loss and the new priorities. Nothing here waits for the device."""
        with self._precision:
            losses, priorities = self.loss(batch, self.online, self.target.network)
        loss = (losses * batch.weight).mean()
        loss.backward()
        self.optimizer.step()
        self.target.in_each_update()
        return loss.detach(), priorities.detach()

    def after_update(self, updates: int) -> None:
        """What depends on the count, and so cannot be in a captured graph."""
        self.set_ramp(updates)
        self.target.after_update(updates)
        if self.average:
            self.average.follow(updates)

    def set_ramp(self, updates: int) -> None:
        if (length := self.config.ramp_updates) and updates <= length:
            self._ramp.fill_((updates / length) ** 2)
        if self._anchor:
            self._anchor.follow(updates)

    def published(self) -> dict[str, Tensor]:
        """The tensors that actors and the evaluator get."""
        average = self.average.network.state_dict(prefix=AVERAGE) if self.average else {}
        return self.online.state_dict() | average

    def weights(self, version: int) -> Weights:
        return Weights(version, as_arrays(self.published()))

    def state(self) -> dict[str, Tensor]:
        """Every tensor that an update reads or changes. These are the tensors, not copies."""
        groups = {
            "online": self.online.state_dict(),
            "target": self.target.state(),
            "average": self.average.network.state_dict() if self.average else {},
            "anchor": self._anchor.network.state_dict() if self._anchor else {},
            "optimizer": self.optimizer.state(),
        }
        return {
            f"{group}.{name}": t for group, state in groups.items() for name, t in state.items()
        }
