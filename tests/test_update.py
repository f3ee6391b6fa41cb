"""The update against values worked out by hand. The decoys are large, so a mix-up shows."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from own_envs import Guarded
from probes import plan_for
from qfleet import td
from qfleet_core.agent.convolutions import regroup
from qfleet_core.agent.heads import make_head
from qfleet_core.agent.input_layer import InputLayer
from qfleet_core.agent.layers import NoisyLinear
from qfleet_core.agent.packed import Inputs
from qfleet_core.data.spec import Spec
from qfleet_core.settings.config import Config
from qfleet_learner.engine import Engine
from qfleet_learner.optimizers import make_optimizer
from qfleet_learner.shift import shift_
from qfleet_learner.update import DQN

BEFORE, AFTER = torch.eye(2)[:1], torch.eye(2)[1:]


def tabular(online, target, /, **settings):
    """Networks that are tables: [state][action], or [state][action][atom]."""
    spec = Spec("vector", (2,), "float32", actions=2)
    dqn = DQN(Config(env="", hidden=(), **settings), spec, torch.device("cpu"))
    for network, table in ((dqn.target.network, target), (dqn.online, online)):
        network.head.weight.data.copy_(torch.tensor(table).flatten(1).T)
        network.head.bias.data.zero_()
    return dqn


def losses_of(dqn, batch):
    return dqn.loss(batch, dqn.online, dqn.target.network)


def batch(reward=1.0, discount=0.5, weight=1.0):
    r_t, discount_t, weights = torch.tensor([[reward], [discount], [weight]])
    return td.Batch(BEFORE, torch.tensor([1]), r_t, discount_t, AFTER, weights)


ONLINE, TARGET = [[900.0, 2.0], [70.0, 50.0]], [[-900.0, -800.0], [4.0, 10.0]]


@pytest.mark.parametrize(
    ("settings", "discount", "loss", "priority"),
    [
        ({"loss": "mse"}, 0.5, 16, 4),  # y = 1 + 10 / 2
        ({"loss": "huber"}, 0.5, 3.5, 4),
        ({"loss": "huber"}, 0.15, 0.125, 0.5),
        ({"loss": "mse"}, 0.0, 1, 1),  # a terminal: y = 1
        ({"loss": "mse", "double": True}, 0.25, 0, 0),  # y = 1 + 4 / 4
        ({"loss": "mse", "advantage_learning": 0.5}, 0.5, 3.5**2, 3.5),  # the gap counts as 1
        ({"loss": "mse", "target": "off"}, 0.5, 34**2, 34),  # y = 1 + 70 / 2
    ],
)
def test_scalar_losses(settings, discount, loss, priority):
    losses, priorities = losses_of(tabular(ONLINE, TARGET, **settings), batch(discount=discount))
    assert (losses.item(), priorities.item()) == pytest.approx((loss, priority))


@pytest.mark.parametrize(
    ("double", "wanted"), [(False, [0, 0.4, 0.6]), (True, [0.3, 0.625, 0.075])]
)
def test_c51_loss(double, wanted):
    # Atoms 0, 2, 4 move to 0.5 + z * 0.875 = 0.5, 2.25, 4.
    sure_low, sure_high, predicted = [0.0, -99, -99], [-99, -99, 0.0], [0.2, 0.3, 0.5]
    online = [[sure_low, np.log(predicted).tolist()], [sure_high, sure_low]]
    low = [math.log(0.4), math.log(0.6), -99]  # gives 0.3, 0.1 + 0.525, 0.075
    high = [-99, math.log(16 / 35), math.log(19 / 35)]  # gives 0, 0.4, 0.6
    settings = {"distribution": "c51", "atoms": 3, "v_min": 0, "v_max": 4, "double": double}
    dqn = tabular(online, [[sure_high, sure_high], [low, high]], **settings)
    kl = sum(w * math.log(w / p) for w, p in zip(wanted, predicted, strict=True) if w)
    assert losses_of(dqn, batch(0.5, 0.875))[0].item() == pytest.approx(kl, rel=1e-4)


def test_the_c51_projection_keeps_all_mass_on_an_atom_and_past_the_ends():
    p_t, support = torch.tensor([[0.2, 0.3, 0.5]] * 3), torch.tensor([-1.0, 0, 1])
    target = td.categorical_target(
        torch.tensor([0.0, 50, 0]), torch.tensor([1.0, 1, 0]), p_t, support
    )
    torch.testing.assert_close(target, torch.tensor([[0.2, 0.3, 0.5], [0, 0, 1], [0, 1, 0]]))


def test_quantile_loss():
    online = [[[900.0, 900.0], [1.5, 5.0]], [[70.0, 70.0], [0.0, 0.0]]]
    target = [[[-900.0, -900.0]] * 2, [[-40.0, 30.0], [2.0, 6.0]]]  # y = 2, 4
    losses, priorities = losses_of(
        tabular(online, target, distribution="quantile", atoms=2), batch()
    )
    low = 0.25 * (0.125 + 2.0) / 2  # 1.5 is under both, at level 1/4
    high = (1 - 0.75) * (2.5 + 0.5) / 2  # 5 is over both, at level 3/4
    assert (losses.item(), priorities.item()) == pytest.approx((low + high, 0.25))


def test_the_quantile_loss_at_given_levels():
    z_tm1, target = torch.tensor([[1.5, 5.0]] * 2), torch.tensor([[2.0, 4.0, 9.0]] * 2)
    losses = td.quantile_loss(z_tm1, target, torch.tensor([[0.1, 0.7], [0.9, 0.2]]))
    # Huber's loss of 1.5 is 0.125 + 2 + 7 from below. That of 5 is 2.5 + 0.5 from above, and 3.5.
    by_hand = [0.1 * 9.125 + 0.3 * 3 + 0.7 * 3.5, 0.9 * 9.125 + 0.8 * 3 + 0.2 * 3.5]
    assert (3 * losses).tolist() == pytest.approx(by_hand)


class Table(nn.Module):
    """Stands in for an IQN network: [state][action] has two returns and then their levels."""

    def __init__(self, head, table):
        super().__init__()
        self.input, self.head, self.table = nn.Identity(), head, torch.tensor(table)

    def outputs(self, x):
        return self.table[x.argmax(1)]


def test_iqn_loss():
    spec = Spec("vector", (2,), "float32", actions=2)
    dqn = DQN(Config(env="", distribution="iqn"), spec, torch.device("cpu"))
    decoy = [900.0, 900.0, 0.5, 0.5]
    online = [[decoy, [1.5, 5.0, 0.1, 0.7]], [decoy, decoy]]
    target = [[decoy, decoy], [[-22.5, 30.0, 0.9, 0.9], [2.0, 6.0, 0.3, 0.4]]]  # y = 2, 4
    losses, priorities = dqn.loss(batch(), *(Table(dqn.online.head, t) for t in (online, target)))
    loss = 0.1 * (0.125 + 2.0) / 2 + (1 - 0.7) * (2.5 + 0.5) / 2
    assert (losses.item(), priorities.item()) == pytest.approx((loss, (0.5 + 2.5 + 3 + 1) / 4))


# At a temperature of 1/2, Q-values that are ln(3) / 2 apart give the policy 1/4, 3/4.
APART = math.log(3) / 2
ENTROPY = 0.25 * math.log(4) + 0.75 * math.log(4 / 3)
SOFT = {"munchausen": 0.9, "munchausen_temperature": 0.5}
SOFT_VALUE = 10 + 0.75 * APART + 0.5 * ENTROPY


@pytest.mark.parametrize(
    ("other", "settings", "unit", "y"),
    [
        (APART, {}, 1, 1 + 0.9 * 0.5 * math.log(0.25) + 0.5 * SOFT_VALUE),
        (900, {}, 1, 1 - 0.9 + 0.5 * SOFT_VALUE),  # clipped
        (-900, {}, 1, 1 + 0.5 * SOFT_VALUE),  # the action was certain
        (-900, {"double": True}, 1, 1 + 0.5 * 10),  # and so is the next one
        (APART, {"scale_rewards": True}, 50, 1 + 0.9 * 0.5 * math.log(0.25) + 0.5 * SOFT_VALUE),
        (900, {"scale_rewards": True}, 50, 1 - 0.9 + 0.5 * SOFT_VALUE),
    ],
)
def test_munchausen_target(other, settings, unit, y):
    """Q(s, a) is 0, and `other` is the other action's. All but the reward is in the unit."""
    online, target = [[other, 0.0], [70.0, 50.0]], [[-900.0, -800.0], [10.0, 10 + APART]]
    dqn = tabular(online, target, **SOFT | settings)
    for network in (dqn.online, dqn.target.network) if unit != 1 else ():
        network.head.set_unit(unit)
    assert losses_of(dqn, batch(reward=float(unit)))[1].item() == pytest.approx(y)


def test_munchausen_mixes_each_quantile_by_the_policy_of_the_means():
    z_t = torch.tensor([[[-30.0, 50.0], [14 + APART, 6 + APART]]])
    v_t = td.soft_value(z_t, td.log_policy(z_t.mean(2), 0.5), 0.5)
    rest = 0.75 * APART + 0.5 * ENTROPY
    assert v_t[0].tolist() == pytest.approx([-7.5 + 10.5 + rest, 12.5 + 4.5 + rest], rel=1e-5)


@pytest.mark.parametrize(("legal_t", "discount"), [([0, 1, 1], 0.5), ([0, 0, 0], 0.0)])
def test_munchausens_policy_leaves_illegal_actions_out(legal_t, discount):
    plan = plan_for(Guarded, hidden=(), dueling=False, scale_rewards=False, double=False, **SOFT)
    dqn = DQN(plan.config, plan.spec, torch.device("cpu"))
    for network, q in ((dqn.online, [APART, 0, 900]), (dqn.target.network, [900, 10, 10 + APART])):
        network.head.weight.data.zero_()
        network.head.bias.data.copy_(torch.tensor(q))
    dqn.online.input.forward = lambda legal: Inputs([torch.zeros(1, 3)], torch.tensor([legal]) > 0)
    masked = batch(discount=discount)._replace(s_tm1=[1, 1, 0], s_t=legal_t)
    y = 1 + 0.9 * 0.5 * math.log(0.25) + discount * SOFT_VALUE
    assert losses_of(dqn, masked)[1].item() == pytest.approx(y)


def test_only_the_action_taken_moves_and_by_its_importance_weight():
    dqn = tabular(ONLINE, TARGET, loss="mse", optimizer="sgd", lr=0.01, target="off")
    dqn.update(batch(weight=0.5))
    moved = dqn.online.head.weight.T - torch.tensor(ONLINE)
    torch.testing.assert_close(moved, torch.tensor([[0, 0.01 * 0.5 * 2 * 34], [0, 0]]))


def test_the_target_starts_equal_and_is_copied_every_c_updates():
    spec = Spec("vector", (2,), "float32", actions=2)
    dqn, equal = DQN(Config(env="", target_every=3), spec, torch.device("cpu")), []
    for updates in range(1, 8):
        equal.append(torch.equal(dqn.online(AFTER), dqn.target.network(AFTER)))
        dqn.update(batch())
        dqn.after_update(updates)
    assert equal == [True, False, False, True, False, False, True]


@pytest.mark.parametrize(("updates", "error"), [(0, 4), (5, 4 - 0.8 / 4), (10, 3.2), (99, 3.2)])
def test_a_learner_takes_the_ramp_up_where_it_stands(updates, error):
    dqn = tabular(ONLINE, TARGET, advantage_learning=0.8, ramp_updates=10)
    Engine(dqn, dqn.online.input.spec, updates)
    assert losses_of(dqn, batch())[1].item() == pytest.approx(error)
    dqn.after_update(10)
    assert losses_of(dqn, batch())[1].item() == pytest.approx(3.2)


def histogram_head():
    return make_head(Config(env="", distribution="hl_gauss", v_min=-20, v_max=100), 1, 2)


def logits_for(head, returns):
    """Those at which the head's loss is least."""
    logits = torch.zeros(len(returns), head.atoms, requires_grad=True)
    (slope,) = torch.autograd.grad(head.loss(logits, returns)[0].sum(), logits)
    return (1 / head.atoms - slope).clamp(min=1e-30).log()


def test_hl_gauss_reads_back_the_return_that_it_has_learned():
    """Within a hundredth, because a bootstrap would add a bias up."""
    head, returns = histogram_head(), torch.tensor([-9, -1, -0.3, 0, 0.3, 1, 7.7, 60])
    logits = logits_for(head, returns)
    torch.testing.assert_close(head.q_values(logits), returns, atol=0.01, rtol=0)
    losses, priorities = head.loss(logits, returns + 0.5)
    assert losses.min() > 0
    assert priorities.tolist() == pytest.approx([0.5] * 8, abs=0.01)


def test_hl_gauss_starts_near_zero_and_holds_any_return_at_its_ends():
    head = histogram_head()
    assert head.q_values(head(torch.zeros(1, 1))).abs().max() < 0.2
    low, high = head.q_values(logits_for(head, torch.tensor([-1e9, 1e9]))).tolist()
    assert (low, high) == pytest.approx((-20, 100), abs=2)


def test_advantage_learning_lowers_an_hl_gauss_target_by_the_gap_between_means():
    head = histogram_head()
    online, target = (
        logits_for(head, torch.tensor(values)).view(2, 2, -1).tolist()
        for values in ([2.5, 2, 70, 50], [-9, -8, 4, 10.0])
    )
    settings = {"distribution": "hl_gauss", "v_min": -20, "v_max": 100, "advantage_learning": 0.8}
    _, priorities = losses_of(tabular(online, target, **settings), batch())
    assert priorities.item() == pytest.approx(1 + 10 / 2 - 0.8 * 0.5 - 2, abs=0.02)


def test_polyak_averaging():
    dqn = tabular(ONLINE, TARGET, target="polyak", tau=0.1)
    dqn.update(batch())
    expected = 0.9 * torch.tensor(TARGET) + 0.1 * dqn.online.head.weight.T
    torch.testing.assert_close(dqn.target.network.head.weight.T, expected)


@pytest.mark.parametrize(("updates", "share"), [(4, 1), (401, 0), (400, 0.1), (4000, 0.04)])
def test_the_average_reaches_back_further_as_the_run_goes_on(updates, share):
    dqn = tabular(ONLINE, TARGET, average_updates=100)
    dqn.average.network.head.weight.zero_()
    dqn.after_update(updates)
    torch.testing.assert_close(dqn.average.network.head.weight, share * torch.tensor(ONLINE).T)


def test_duelling_subtracts_the_mean_advantage():
    table = [[10.0, 1.0, 5.0], [0.0, 0.0, 0.0]]
    assert tabular(table, table, dueling=True).online(BEFORE).tolist() == [[8, 12]]


def descend(optimizer, layer, gradients):
    for gradient in gradients:
        layer.weight.grad = torch.tensor([gradient])
        optimizer.step()
    return layer.weight.detach()[0].tolist()


def from_zero(**settings):
    layer = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return make_optimizer(Config(env="", **settings), layer), layer


@pytest.mark.parametrize(("kind", "variance"), [("rmsprop", 4), ("centered_rmsprop", 4 - 1)])
def test_rmsprop_adds_epsilon_inside_the_root(kind, variance):
    optimizer, layer = from_zero(optimizer=kind, lr=0.1, rmsprop_decay=0.75, optimizer_eps=5)
    assert descend(optimizer, layer, [[4.0, 0.0]]) == pytest.approx(
        [-0.4 / (variance + 5) ** 0.5, 0]
    )


def test_the_learning_rate_falls_with_the_root_of_the_updates():
    optimizer, layer = from_zero(lr=0.1, lr_decay_updates=1)
    moved = 0.1 * (1 + 2**-0.5 + 3**-0.5 + 1 / 2)  # Adam's steps on a constant gradient are lr
    assert descend(optimizer, layer, [[5.0, -2.0]] * 4) == pytest.approx([-moved, moved])


def test_adam_equals_torchs():
    gradients = np.random.default_rng(0).normal(size=(20, 2)).tolist()
    ours, theirs = from_zero(lr=0.1, optimizer_eps=0.01), from_zero()[1]
    reference = torch.optim.Adam(theirs.parameters(), 0.1, eps=0.01)
    assert descend(*ours, gradients) == pytest.approx(
        descend(reference, theirs, gradients), rel=1e-5
    )


@pytest.mark.parametrize("outputs", [3, 12])
def test_muon_moves_a_convolution_about_as_far_along_a_faint_direction_as_along_a_strong_one(
    outputs,
):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(2, outputs, 2)).to(memory_format=torch.channels_last)
    weight, bias = (nn.init.zeros_(p) for p in network.parameters())
    left, _, right = torch.linalg.svd(torch.randn(outputs, 8), full_matrices=False)
    weight.grad = (left * torch.logspace(0, -2, len(right)) @ right).view(weight.shape)
    bias.grad = torch.full_like(bias, 7)
    make_optimizer(Config(env="", optimizer="muon", lr=0.1), network).step()
    moved = -left.T @ weight.detach().flatten(1) @ right.T / (0.1 * 0.2 * max(outputs, 8) ** 0.5)
    torch.testing.assert_close(moved, moved.diag().diag(), atol=1e-3, rtol=0)
    assert moved.diag().tolist() == pytest.approx([0.95] * len(right), abs=0.3)
    assert bias.tolist() == pytest.approx([-0.1] * outputs)  # Adam's first step


def test_only_long_gradients_are_clipped():
    optimizer, layer = from_zero(optimizer="sgd", lr=1, max_grad_norm=5)
    assert descend(optimizer, layer, [[30.0, 40.0], [0.5, 0.0]]) == pytest.approx([-3.5, -4])


@pytest.mark.parametrize("limit", [0.1, 10, 40])
def test_clipping_is_within_rounding_of_the_exact_rule(limit):
    """torch adds 1e-6 to the norm that it divides by."""
    rng = np.random.default_rng(0)
    for gradient in rng.normal(size=(200, 2)) * limit * rng.lognormal(0, 2, (200, 1)):
        exact = -gradient * min(1, limit / np.linalg.norm(gradient))
        step = descend(*from_zero(optimizer="sgd", lr=1, max_grad_norm=limit), [gradient.tolist()])
        np.testing.assert_allclose(step, exact, rtol=1e-6 / limit + 4 * np.finfo(np.float32).eps)


def test_noise_has_the_factorised_spread_and_can_be_turned_off():
    torch.manual_seed(0)
    layer, x = NoisyLinear(4, 1, sigma=0.5), torch.ones(100_000, 4)
    noisy = layer(x)
    layer.noisy = False
    power = math.sqrt(2 / math.pi)  # E[f(noise)^2] = E|noise|
    assert (noisy - layer(x)).var().item() == pytest.approx(
        0.25**2 * power * (4 * power + 1), rel=0.03
    )
    assert layer(x).std() < 1e-6


@pytest.mark.parametrize(("shape", "pool"), [((4, 84, 84), (2, 2)), ((3, 31, 50), (1, 3))])
def test_the_one_pass_input_equals_torchs(shape, pool):
    layer = InputLayer(Spec("image", shape, "uint8", 2, pixel_range=255), pool, normalize=True)
    images = torch.randint(256, (5, *shape), dtype=torch.uint8)
    layer.fit(images)
    pooled = nn.functional.avg_pool2d(images.float(), pool)
    torch.testing.assert_close(layer(images), (pooled - pooled.median(0).values) * layer.scale)


@pytest.mark.parametrize(("kernel", "stride", "width"), [(8, 4, 84), (4, 2, 42), (4, 2, 41)])
def test_regrouping_pixels_leaves_a_convolution_as_it_is(kernel, stride, width):
    conv, x = nn.Conv2d(4, 16, kernel, stride), torch.randn(2, 4, 30, width)
    torch.testing.assert_close(nn.functional.conv2d(*regroup(x, conv)), conv(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_shift_moves_all_frames_of_an_image_alike_by_each_of_nine_offsets(layout):
    torch.manual_seed(0)
    x = torch.zeros(200, 2, 5, 7).contiguous(memory_format=layout)
    x[:, :, 2, 3] = torch.tensor([1.0, 2.0])
    before = x.clone()
    shift_(x, chance=torch.tensor(0.0))
    assert torch.equal(x, before)
    shift_(x, chance=torch.tensor(1.0))
    assert torch.equal(2 * x[:, 0], x[:, 1])
    assert x[:, 0].sum((1, 2)).tolist() == [1] * 200
    places = {tuple(place) for place in x[:, 0].nonzero()[:, 1:].tolist()}
    assert places == {(row, column) for row in (1, 2, 3) for column in (2, 3, 4)}


def test_a_wider_shift_reaches_as_far_as_it_says():
    torch.manual_seed(0)
    x = torch.zeros(2000, 1, 7, 9)
    x[:, :, 3, 4] = 1
    shift_(x, torch.tensor(1.0), reach=2)
    counts = x.sum((0, 1))
    assert counts[1:6, 2:7].sum() == 2000
    assert 0 < counts[1, 2] < counts[2, 3] < counts[3, 4]
