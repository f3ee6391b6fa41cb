"""Acting in 8 bits, against the same network in fp32."""

import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from probes import Static, plan_for
from qfleet_actors.acting import actor_inference
from qfleet_actors.actor import Actor
from qfleet_actors.inference import Inference
from qfleet_actors.int8 import feature_maps, operators
from qfleet_actors.int8.audit import Audit
from qfleet_actors.int8.feature_maps import FeatureMap, Layer, Window
from qfleet_actors.int8.rounding import IntegerWeights, Levels
from qfleet_actors.quantized import QuantizedInference
from qfleet_core.agent.network import QNetwork
from qfleet_core.data.spec import Part, Spec
from qfleet_core.roles import REPEATABLE, Directive
from qfleet_core.settings.config import Config
from qfleet_replay.transport import LocalLinks, LocalPort
from qfleet_replay.writer import Writer

ATARI = Spec("atari", (4, 84, 84), "uint8", 6, stack=4, pixel_range=255)
SMALL = Spec("image", (12, 12, 3), "uint8", 6, channels_last=True, pixel_range=255)
BATCH = 4


def film(shape, frames, seed=0):
    """Batches of noise, in which a few blocks change from each to the next."""
    rng = np.random.default_rng(seed)
    images = rng.integers(256, size=(BATCH, *shape), dtype=np.uint8)
    for _ in range(frames):
        for image in images:
            corner = rng.integers(shape)
            image[tuple(slice(max(0, at - 3), at + 1) for at in corner)] = rng.integers(256)
        yield images.copy()


def quantized(spec, **settings):
    torch.manual_seed(0)
    config = Config(env="", **{"hidden": (64,)} | settings)
    return QuantizedInference(QNetwork(config, spec), BATCH, config.gamma), config


def errors(acting, batches):
    """Of each batch's Q-values, over how much those vary with the image, at the same noise."""

    def exact(observations):
        with torch.random.fork_rng(devices=[]):
            return Inference(acting.network)(observations)

    found = []
    for observations in batches:
        wanted, decoy = exact(observations), exact(np.roll(observations, 1, 0))
        rounded = acting(observations)
        np.testing.assert_array_equal(np.isinf(rounded), np.isinf(wanted))
        legal = np.isfinite(wanted) & np.isfinite(decoy)
        error, variation = (np.linalg.norm(q[legal] - wanted[legal]) for q in (rounded, decoy))
        found.append(error / variation)
    return found


def assert_near_fp32(acting, batches, most=0.08):
    worst = max(errors(acting, batches))
    assert 1e-4 < worst < most  # with no error at all, it ran in fp32
    assert not acting.events


def lively(network):
    """With torch's first weights, Q-values hardly depend on the image, so no fault would show."""
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if parameter.dim() > 1 and "sigma" not in name:
                parameter *= 2
    return network


@pytest.mark.parametrize(
    "settings",
    [
        {"network": "nature"},
        {"network": "dqn2013", "normalize": True, "layer_norm": True},
        {"network": "small", "normalize": "running"},
        {"network": "nature", "noise": 0.5, "dueling": True, "distribution": "quantile"},
        {"network": "impala", "spectral_norm": True, "distribution": "iqn", "noise": 0.5},
    ],
    ids=lambda settings: settings["network"],
)
def test_built_in_torsos_stay_near_fp32_and_take_new_weights(settings):
    acting, config = quantized(ATARI, **settings)
    for seed in range(2):
        network = lively(QNetwork(config, ATARI))
        if config.normalize:
            network.input.fit(torch.from_numpy(next(film(ATARI.shape, 1, seed=9))))
        acting.load(network.weights(seed))
        # Untrained, Impala's max-pools make one image of noise look much like another.
        most = 0.3 if config.network == "impala" else 0.08
        assert_near_fp32(acting, (next(film(ATARI.shape, 1, i)) for i in range(4)), most)


class Block(nn.Module):
    """torchvision's kind: batch norm, and a sum and ReLUs in place."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 1, 1, bias=False)
        self.norm = nn.BatchNorm2d(16)
        for tensor in self.norm.state_dict().values():
            tensor.data += torch.rand(tensor.shape).to(tensor.dtype)

    def forward(self, x):
        x = self.stem(x).relu_()
        out = self.norm(self.conv(x))
        out += x
        return out.relu_().view(len(x), -1)


class Odd(nn.Module):
    """Kernels with no 8-bit form between those with one, views, and an accumulator."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, (3, 1)), nn.Conv2d(4, 10, 2, padding=(0, 1))
        self.depthwise = nn.Conv2d(10, 10, 3, groups=10)

    def forward(self, x):
        x = self.first(2 * x - 1)
        x[:, :2] *= -1
        total = torch.zeros(len(x), 10, 9, 13)
        total += self.second(functional.silu(functional.group_norm(x, 2))[:, 4:])
        total += self.second(x[:, :4])
        return functional.max_pool2d(self.depthwise(total), 2, ceil_mode=True)


@pytest.mark.parametrize("torso", [Block, Odd])
def test_own_torsos_stay_near_fp32(torso):
    acting, _ = quantized(SMALL, network=torso)
    lively(acting.network)
    assert_near_fp32(acting, (next(film(SMALL.shape, 1, i)) for i in range(6)))


def test_packed_observations_keep_their_mask():
    parts = (Part("image", (1, 8, 8), "uint8", pixel_range=255), Part("mask", (8,), "uint8"))
    spec = Spec("image", (72,), "uint8", 8, mask="info", packed=parts)
    acting, _ = quantized(spec, network="small")
    batches = [next(film(spec.shape, 1, i)) for i in range(4)]
    for observations in batches:
        observations[:, 65:] %= 2
    assert_near_fp32(acting, batches)
    assert np.isinf(acting(batches[0])).any()


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((9, 11, 16), Window(3, 3, 1, 1, 1, 1, 7)),
        ((20, 84, 4), Window(8, 8, 4, 4, 0, 0, 7)),
        ((7, 130, 3), Window(2, 5, 3, 2, 1, 4, 7)),
        ((6, 5, 1), Window(1, 1, 2, 2, 1, 2, 7)),
    ],
    ids=str,
)
def test_computing_only_what_changed_gives_the_same_bytes(shape, window, monkeypatch):
    monkeypatch.setattr(feature_maps, "_CHUNK_BYTES", 2048)
    rng, levels = np.random.default_rng(0), Levels(np.float32(1), np.uint8(7))
    kernel = rng.integers(-3, 4, size=(8, *window[:2], shape[2]), dtype=np.int8)
    weights = IntegerWeights(kernel.reshape(8, -1), np.full(8, 1 / 32, np.float32), np.zeros(8))
    work = operators.convolution(window, weights, levels, Levels(np.float32(1), np.uint8(128)))

    def obvious(images):
        x, w = (torch.from_numpy(a).permute(0, 3, 1, 2).double() for a in (images, kernel))
        y = functional.conv2d(x - 7, w, None, window[2:4], window[4:6])
        y = ((y / 32).round() + 128).clamp(0, 255)
        return y, functional.max_pool2d(y, 3, 2, 1)

    computed, halving = [], Window(3, 3, 2, 2, 1, 1)
    counting = work._replace(on_windows=lambda w: computed.append(w.shape[1]) or work[0](w))
    maps = [FeatureMap(*y.shape) for y in obvious(next(film(shape, 1)))]
    source = FeatureMap(BATCH, shape[2], *shape[:2])
    layers = (
        Layer(counting, [source], window, maps[0]),
        Layer(operators.max_pool(halving, 8), maps[:1], halving, maps[1]),
    )
    for images in film(shape, 30):
        source.update(images)
        for layer, out, wanted in zip(layers, maps, obvious(images), strict=True):
            layer()
            np.testing.assert_array_equal(out.values, wanted.permute(0, 2, 3, 1))
    if shape[1] > 8:
        assert 0 < sum(computed) < 0.5 * 30 * maps[0].values[..., 0].size


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_the_audit_counts_lost_value_and_not_near_ties(unit):
    def verdict(q, wrong_states):
        audit, exact = Audit(gamma=0.99), unit * np.tile([*q, -np.inf], (200, 1))
        rounded = exact.copy()
        rounded[:wrong_states, 0] = -np.inf
        audit.add(exact, rounded)
        return audit.passes

    assert verdict([5, 4, 4], wrong_states=2)  # 1 in 100 loses 1, and the best action gains 2/3
    assert not verdict([5, 4, 4], wrong_states=3)
    assert not verdict([105, 104, 104], wrong_states=3)
    assert verdict([5, 4.99, 3], wrong_states=200)
    assert verdict([5, 4.9999, 4.9999], wrong_states=200)
    assert not verdict([5, 4.99, 4.99], wrong_states=200)


class Drowned(nn.Module):
    """One loud channel, which nothing reads, leaves no levels for the others."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, x):
        return self.conv(x - 0.5)[:, 1:]


def test_it_goes_back_to_fp32_while_its_actions_lose_value():
    acting, _ = quantized(SMALL, network=Drowned)
    acting._longest_gap = 4
    batches = [next(film(SMALL.shape, 1, i)) for i in range(40)]
    lively(acting.network)
    assert_near_fp32(acting, batches)
    loud = acting.network.weights(1)
    loud.arrays["torso.1.conv.bias"][0] = 1e4
    acting.load(loud)
    found = errors(acting, batches)
    assert max(found) > 0.3
    assert found[-16:] == [0] * 16
    assert ["back to fp32" in event for event in acting.events] == [True]


def test_8_bits_come_back_once_they_are_good_again():
    audit, exact = Audit(gamma=0.99), np.tile([1.0, 0.0], (64, 1))
    audit.add(exact, -exact)
    verdicts = [audit.add(exact, exact) or audit.passes for _ in range(40)]
    assert verdicts == sorted(verdicts)
    assert not verdicts[10]
    assert verdicts[-1]


class Detour(nn.Conv2d):
    def __init__(self, detour, dilation):
        super().__init__(4, 48, 8, padding=4, dilation=dilation)
        self.detour = detour

    def forward(self, x):
        return functional.max_pool2d(self.detour(super().forward(x)), 8)


@pytest.mark.parametrize(
    ("detour", "dilation", "words"),
    [
        (lambda x: x if x.mean() > 0 else -x, 1, "depends on a tensor's values"),
        (lambda x: torch.from_numpy(np.abs(x.numpy())), 1, "leaves torch"),
        (torch.relu, 2, "none of its layers"),
    ],
)
def test_an_actor_says_once_that_it_cannot_convert_a_torso_and_plays_on(detour, dilation, words):
    torso = functools.partial(Detour, detour, dilation)
    plan = plan_for(Static, env_args={"side": 32}, network=torso, hidden=16, envs_per_actor=2)
    weights, rng = QNetwork(plan.config, plan.spec).weights(0), np.random.default_rng(0)
    actor = Actor(plan.config, plan.spec, 0, lambda: weights, Writer(LocalLinks()), rng, REPEATABLE)
    actor.direct(Directive(shards=(LocalPort(),)))
    messages = []
    for _ in range(3):
        actor.step()
        messages += [event for event in actor.report().events if isinstance(event, str)]
    assert [words in message for message in messages] == [True]
    assert actor.report().counters["steps"] == 6


@pytest.mark.parametrize(
    ("settings", "in_8_bits"),
    [
        ({"network": "dqn2013", "hidden": 256}, True),
        ({"network": "impala"}, True),
        ({"network": "impala", "actor_precision": "fp32"}, False),
        ({"network": "small", "hidden": 256}, False),
        ({"network": "sparse", "hidden": (2048, 2048)}, False),
    ],
)
def test_only_large_dense_networks_run_in_8_bits(settings, in_8_bits):
    acting = actor_inference(Config(env="", **settings), ATARI)
    assert isinstance(acting, QuantizedInference) == in_8_bits
