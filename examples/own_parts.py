"""A head and a target rule of one's own, trained on Ray: python examples/own_parts.py"""

import torch

import qfleet


class HistogramHead(qfleet.Head):
    """HL-Gauss (Imani and White 2018): a classifier over bins of return, with blurred targets."""

    capturable = True  # it does the same at every call, so it may be replayed from a graph

    def __init__(self, config, features, actions):
        super().__init__(config, features, actions, atoms=config.atoms)
        edges = torch.linspace(config.v_min, config.v_max, config.atoms + 1)
        self.register_buffer("edges", edges)
        self.sigma = 0.75 * (config.v_max - config.v_min) / config.atoms

    def q_values(self, logits):
        return logits.softmax(-1) @ ((self.edges[:-1] + self.edges[1:]) / 2)

    def target(self, r_t, discount_t, logits_t):
        y = qfleet.td.q_target(r_t, discount_t, self.q_values(logits_t))
        return y.clamp(self.edges[0], self.edges[-1])

    def loss(self, logits_tm1, y):
        mass = torch.special.ndtr((self.edges - y[:, None]) / self.sigma).diff()
        cross_entropy = -(mass * logits_tm1.log_softmax(1)).sum(1) / mass.sum(1)
        return cross_entropy, (y - self.q_values(logits_tm1)).abs()


class ClippedDoubleQ(qfleet.TargetRule):
    """The lower of the two networks' values for the greedy action (after Fujimoto et al. 2018)."""

    capturable = True

    def bootstrap(self, x_t, online, target):
        outputs, q_values = online.outputs(x_t), online.head.q_values
        greedy = q_values(outputs).argmax(1)
        ours, theirs = (qfleet.td.take(out, greedy) for out in (outputs, target.outputs(x_t)))
        lower = (q_values(ours) < q_values(theirs)).long()
        return qfleet.td.take(torch.stack([theirs, ours], 1), lower)


if __name__ == "__main__":
    run = qfleet.train(
        "CartPole-v1",
        head=f"{__file__}:HistogramHead",  # by its path, so that the run can find it again
        target_rule=f"{__file__}:ClippedDoubleQ",
        v_min=0,
        v_max=100,
        steps=40_000,
    )
    print(qfleet.load_policy(run).evaluate(episodes=10).mean)
