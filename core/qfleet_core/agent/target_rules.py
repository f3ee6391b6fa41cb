"""Target rules say what the next state is worth. They run without gradients."""

from torch import Tensor

from qfleet_core.agent import td
from qfleet_core.agent.network import QNetwork, legal_in
from qfleet_core.agent.packed import Inputs
from qfleet_core.agent.parts import is_capturable, require_subclass
from qfleet_core.settings.config import Config


class TargetRule:
    """Q-learning (Mnih et al. 2015): the target network's best action."""

    capturable = True

    def __init__(self, config: Config, ramp: Tensor) -> None:
        """`ramp` is a scalar that rises from 0 to 1 over `ramp_updates`."""
        self.config, self.ramp = config, ramp

    def bootstrap(self, x_t: Tensor | Inputs, online: QNetwork, target: QNetwork) -> Tensor:
        """The head's outputs for one next action. `x_t` has been through the input layer."""
        out_t = target.outputs(x_t)
        return td.take(out_t, target.head.q_values(out_t).argmax(1))

    def shaped_reward(
        self, batch: td.Batch, x_tm1: Tensor | Inputs, out_tm1: Tensor, online: QNetwork
    ) -> Tensor:
        """The reward to learn from. `out_tm1` are the online outputs for every action."""
        return batch.r_t

    def adjust(self, y: Tensor, out_tm1: Tensor, a_tm1: Tensor) -> Tensor:
        """A last word on the head's target `y`, from the online outputs for every action."""
        return y


class DoubleQ(TargetRule):
    """The online network chooses and the target network values (van Hasselt et al. 2016)."""

    capturable = True

    def bootstrap(self, x_t: Tensor | Inputs, online: QNetwork, target: QNetwork) -> Tensor:
        return td.take(target.outputs(x_t), online.head.q_values(online.outputs(x_t)).argmax(1))


class Munchausen(TargetRule):
    """Soft Q-learning, with the action's log-probability in its reward (Vieillard et al. 2020).

    That probability is the online network's (Clark et al. 2025), which saves a pass.
    """

    capturable = True

    def __init__(self, config: Config, ramp: Tensor, unit: Tensor | None) -> None:
        super().__init__(config, ramp)
        self._unit = 1.0 if unit is None else unit

    def bootstrap(self, x_t: Tensor | Inputs, online: QNetwork, target: QNetwork) -> Tensor:
        out_t, temperature = target.outputs(x_t), self._temperature()
        q_t = online.head.q_values(online.outputs(x_t) if self.config.double else out_t)
        return td.soft_value(out_t, td.log_policy(q_t, temperature, legal_in(x_t)), temperature)

    def shaped_reward(
        self, batch: td.Batch, x_tm1: Tensor | Inputs, out_tm1: Tensor, online: QNetwork
    ) -> Tensor:
        temperature = self._temperature()
        log_pi = td.log_policy(online.head.q_values(out_tm1), temperature, legal_in(x_tm1))
        term = td.munchausen_term(log_pi, batch.a_tm1, temperature, limit=self._unit)
        return batch.r_t + self.config.munchausen * term

    def _temperature(self) -> Tensor | float:
        return self.config.munchausen_temperature * self._unit  # the unit changes in a run


class AdvantageLearning(TargetRule):
    """Another rule's target, less a share of the action gap (Bellemare et al. 2016)."""

    def __init__(self, rule: TargetRule, unit: Tensor | None) -> None:
        super().__init__(rule.config, rule.ramp)
        self._rule = rule
        self._unit = unit
        self.capturable = is_capturable(rule)

    def bootstrap(self, x_t: Tensor | Inputs, online: QNetwork, target: QNetwork) -> Tensor:
        return self._rule.bootstrap(x_t, online, target)

    def shaped_reward(
        self, batch: td.Batch, x_tm1: Tensor | Inputs, out_tm1: Tensor, online: QNetwork
    ) -> Tensor:
        limit = 1.0 if self._unit is None else self._unit
        gap = td.action_gap(online.head.q_values(out_tm1), batch.a_tm1, limit)
        return batch.r_t - self.ramp * self.config.advantage_learning * gap


def make_target_rule(config: Config, ramp: Tensor, unit: Tensor | None = None) -> TargetRule:
    """`unit` is the head's, if it has one."""
    if config.munchausen:
        return Munchausen(config, ramp, unit)
    kind = config.target_rule or (DoubleQ if config.double else TargetRule)
    rule = require_subclass("target_rule", kind, TargetRule)(config, ramp)
    return AdvantageLearning(rule, unit) if config.advantage_learning else rule
