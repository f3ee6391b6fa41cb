"""The GPU engine against plain eager updates: on a fake GPU always, and on a real one if any."""

import functools
import gc
import itertools
import random
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import qfleet
from fake_gpu import fake_gpu
from probes import PixelCatch, draw_of_play, plan_for
from qfleet.planning.presets import PRESETS
from qfleet_core.agent.td import Batch
from qfleet_learner.cuda_engine import CudaEngine
from qfleet_learner.shift import shift_
from qfleet_learner.update import DQN, TDLoss

DRAWS = (4, 1, 3, 4, 2, 4)  # batches in each: they go round the slots twice, and most leave room
SHORT = {"ramp_updates": 12, "lr_decay_updates": 4, "target_every": 5}
BETA = 0.5
SMALL_SCREEN = functools.partial(PixelCatch, cell=3)
ROUNDING = 1e-3  # what a real GPU's kernels may differ by, in a graph and outside it


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.cuda)])
def gpu(request):
    """The device that stands for a GPU."""
    gc.freeze()  # so that the collection before each capture is quick
    request.addfinalizer(gc.unfreeze)
    if request.param == "fake":
        with fake_gpu():
            yield torch.device("cpu")
    elif torch.cuda.is_available():
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            yield torch.device("cuda")
    else:
        pytest.skip("there is no GPU")


@functools.cache
def play(env, batch_size):
    plan = plan_for(env, device="cpu")
    return plan.spec, [draw_of_play(plan, n * batch_size, seed) for seed, n in enumerate(DRAWS)]


@functools.cache
def config_of(preset, env=None):
    # On Atari's screens, btr's updates would take a CPU minutes.
    usual = "seaquest" if "network" in PRESETS[preset] else "Acrobot-v1"
    env = env or (SMALL_SCREEN if preset == "btr" else usual)
    return env, plan_for(env, preset=preset, device="cpu").config


class Case:
    """A preset on a GPU, with its schedules short enough to run their course."""

    def __init__(self, gpu, preset, updates=0, draws=None, env=None, **settings):
        env, config = config_of(preset, env)
        short = {key: length for key, length in SHORT.items() if getattr(config, key)}
        small = {"batch_size": 4} if gpu.type == "cpu" else {}
        small |= {"impala_width": 1, "hidden": (16,)} if env is SMALL_SCREEN else {}
        placed = {"device": "cuda", "in_process": False}
        self.config = config.replace(**placed | short | small | settings)
        self.spec, played = play(env, self.config.batch_size)
        self.draws = played[:draws]
        self.gpu, self.updates = gpu, updates

    def dqn(self, kind=DQN):
        torch.manual_seed(0)
        return kind(self.config, self.spec, self.gpu)

    def engine(self, dqn):
        return CudaEngine(dqn, self.spec, self.updates, max(DRAWS), 2, not self.config.in_process)

    def batches(self, draw):
        size = self.config.batch_size
        states = np.empty((2, len(draw), *self.spec.shape), self.spec.dtype)
        draw.decode(self.spec, 0, *states)
        rows, weights = draw.rows, draw.weights(BETA, size).flatten()
        actions = rows["action"].astype(np.int64)
        columns = (states[0], actions, rows["reward"], rows["discount"], states[1], weights)
        for i in range(0, len(draw), size):
            yield Batch(*(torch.from_numpy(c[i : i + size].copy()).to(self.gpu) for c in columns))

    def begin(self, dqn):
        """As in a learner, the input layer is fitted after the capture."""
        if self.config.normalize:
            dqn.online.input.fit(torch.cat([batch.s_t for batch in self.batches(self.draws[0])]))
            dqn.target.sync()
        torch.manual_seed(1)

    def eager(self, kind=DQN):
        dqn, results = self.dqn(kind), []
        dqn.set_ramp(self.updates)
        self.begin(dqn)
        start = snapshot(dqn)
        for batch in (batch for draw in self.draws for batch in self.batches(draw)):
            results.append([tensor.cpu().numpy().flatten() for tensor in dqn.update(batch)])
            dqn.after_update(self.updates + len(results))
        return outcome(dqn, start, results)

    def by_the_engine(self, kind=DQN):
        dqn = self.dqn(kind)
        engine = self.engine(dqn)
        self.begin(dqn)
        start = snapshot(dqn)
        results = [result for draw in self.draws for result in engine.learn(draw, BETA)]
        results += engine.finish()
        assert [result.draw for result in results] == self.draws
        assert engine.updates == self.updates + sum(DRAWS[: len(self.draws)])
        return outcome(dqn, start, [(result.losses, result.priorities) for result in results])


def snapshot(dqn):
    return {name: t.to("cpu", copy=True).numpy().flatten() for name, t in dqn.state().items()}


def outcome(dqn, start, results):
    """Each update's loss and priorities, and how far the networks and the optimiser moved."""
    moved = {}
    for name, array in snapshot(dqn).items():
        moved.setdefault(name.partition(".")[0], []).append(array - start[name])
    parts = dict(zip(("losses", "priorities"), zip(*results, strict=True), strict=True)) | moved
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}


def distance(ours, reference):
    """The largest relative error of any part."""
    norm = np.linalg.norm
    assert norm(reference["online"]) > 0
    return np.max([norm(ours[name] - part) / (norm(part) or 1) for name, part in reference.items()])


def assert_equal_updates(case):
    tolerance = ROUNDING if case.gpu.type == "cuda" else 0
    assert distance(case.by_the_engine(), case.eager()) <= tolerance


@pytest.mark.parametrize("preset", PRESETS)
def test_captured_updates_equal_eager_ones(gpu, preset):
    assert_equal_updates(Case(gpu, preset))


@pytest.mark.cuda
@pytest.mark.parametrize("gpu", ["real"], indirect=True)
def test_so_do_btrs_at_their_full_size(gpu):
    assert_equal_updates(Case(gpu, "btr", env="seaquest"))


def own_torso(shape):
    return nn.Sequential(nn.Conv2d(shape[0], 4, 8, 8), nn.BatchNorm2d(4), nn.ReLU())


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        pytest.param("fast", {"updates": 7}, id="resumed"),
        pytest.param("fast", {"precision": "fp32", "in_process": True}, id="fp32"),
        pytest.param("vector", {"distribution": "quantile", "target": "polyak"}, id="quantile"),
        pytest.param("image", {"network": own_torso, "hidden": ()}, id="own_torso"),
    ],
)
def test_they_are_equal_beyond_the_presets(gpu, preset, settings):
    assert_equal_updates(Case(gpu, preset, **settings))


# Negative controls. Each is right when it runs eagerly, and stands still in a graph.


class RampInPython(DQN):
    def set_ramp(self, updates):
        self.loss = TDLoss(self.config, min(1, updates / self.config.ramp_updates) ** 2)


class LearningRateInPython(DQN):
    def set_ramp(self, updates):
        super().set_ramp(updates)
        lr = self.config.lr / (1 + updates / self.config.lr_decay_updates) ** 0.5
        self.optimizer._config = self.config.replace(lr=lr, lr_decay_updates=None)


class SyncInTheUpdate(DQN):
    done = 0

    def update(self, batch):
        result = super().update(batch)
        if (self.done + 1) % self.config.target_every == 0:
            self.target.sync()
        return result

    def after_update(self, updates):
        self.set_ramp(updates)
        self.done = updates


@pytest.mark.parametrize("mistake", [RampInPython, LearningRateInPython, SyncInTheUpdate])
def test_a_frozen_schedule_would_show(gpu, mistake):
    case = Case(gpu, "fast")
    assert distance(case.by_the_engine(mistake), case.eager(mistake)) > 30 * ROUNDING


class SameRandomNumbers(DQN):
    """What a graph would do if it kept the numbers that it drew first."""

    def after_update(self, updates):
        super().after_update(updates)
        torch.manual_seed(1)


@pytest.mark.parametrize(
    ("preset", "settings"), [("fast", {}), ("vector", {"noise": 0.5})], ids=["shifts", "noise"]
)
def test_frozen_random_numbers_would_show(gpu, preset, settings):
    case = Case(gpu, preset, **settings)
    assert distance(case.by_the_engine(SameRandomNumbers), case.eager()) > 30 * ROUNDING


class LevelsFromPython(DQN):
    def update(self, batch):
        level = random.random()
        with mock.patch(
            "torch.rand", lambda *shape, device: torch.full(shape, level, device=device)
        ):
            return super().update(batch)


@pytest.mark.parametrize(
    ("settings", "kind", "losses"),
    [
        pytest.param({"noise": 0}, DQN, 4, id="levels"),
        pytest.param({"distribution": "off"}, DQN, 4, id="noise"),
        pytest.param({"noise": 0, "distribution": "off"}, DQN, 1, id="neither"),
        pytest.param({"noise": 0}, LevelsFromPython, 1, id="frozen"),
    ],
)
def test_each_replay_of_btrs_graph_draws_its_levels_and_noise_afresh(gpu, settings, kind, losses):
    """The minibatch and the weights stay the same, so only what is drawn can change the loss."""
    still = {"optimizer": "sgd", "lr": 1e-30, "network": "small"}
    case = Case(gpu, "btr", **still | settings)
    engine, one_batch = case.engine(case.dqn(kind)), case.draws[1]
    results = [result for _ in range(4) for result in engine.learn(one_batch, BETA)]
    assert len({result.losses.item() for result in results + engine.finish()}) == losses


class NoNoise(DQN):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.online.set_noise(False)
        self.target.network.set_noise(False)


# Each device draws its own random numbers, and Adam would blow rounding errors up.
COMPARABLE = {"draws": 1, "batch_size": 8, "optimizer": "sgd", "lr": 1e-3, "shift_share": 0}


@pytest.fixture(scope="module", params=PRESETS)
def on_the_cpu(request):
    case = Case(torch.device("cpu"), request.param, device="cpu", precision="fp32", **COMPARABLE)
    return request.param, case.eager(NoNoise)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.05), ("auto", 0.25)])
def test_the_gpu_learns_what_the_cpu_learns(on_the_cpu, gpu, precision, tolerance):
    preset, reference = on_the_cpu
    ours = Case(gpu, preset, precision=precision, **COMPARABLE).by_the_engine(NoNoise)
    assert distance(ours, reference) < tolerance


@pytest.mark.parametrize("preset", ["long", "nature"])
def test_a_gpu_convolves_densely_in_bf16_and_keeps_the_head_in_fp32(gpu, preset):
    case = Case(gpu, preset, draws=1)
    dqn, seen = case.dqn(), []
    for part in (dqn.online.input, dqn.online.torso, dqn.online.head):
        part.register_forward_hook(lambda part, inputs, output: seen.append(output.dtype))
    dqn.update(next(case.batches(case.draws[0])))
    assert seen == [torch.bfloat16] * 3 + [torch.float32]


def test_btrs_graph_has_its_large_layers_in_bf16_and_its_levels_and_head_in_fp32(gpu):
    case = Case(gpu, "btr")
    dqn, seen = case.dqn(), {}
    for part in (dqn.online.torso, dqn.online.dense, dqn.online.head):
        part.register_forward_hook(lambda part, inputs, output: seen.update({part: output}))
    assert case.engine(dqn)._graph
    torso, (features, levels), head = seen.values()
    assert torso.dtype == features.dtype == torch.bfloat16
    assert levels.dtype == head.dtype == torch.float32


def test_shifts_move_images_by_each_of_nine_offsets(gpu):
    x = torch.zeros(200, 5, 7, 4, dtype=torch.bfloat16, device=gpu).permute(0, 3, 1, 2)
    x[:, :, 2, 3] = 1
    shift_(x, chance=torch.ones((), device=gpu))
    assert x.sum((2, 3)).eq(1).all()
    places = {tuple(place) for place in x.nonzero()[:, 2:].tolist()}
    assert places == set(itertools.product((1, 2, 3), (2, 3, 4)))


@pytest.mark.parametrize("in_process", [False, True])
def test_weights_are_those_of_the_update_that_they_name(gpu, in_process):
    case = Case(gpu, "fast", in_process=in_process)
    dqn = case.dqn()
    engine, truth, handed_out = case.engine(dqn), {}, []
    for draw in case.draws * 2:
        engine.learn(draw, BETA)
        handed_out.append(engine.weights_soon())
        truth[engine.updates] = dqn.weights(engine.updates).arrays
    assert len(list(filter(None, handed_out))) >= (len(truth) if in_process else 2)
    for weights in filter(None, handed_out):
        np.testing.assert_equal(weights.arrays, truth[weights.version])


def test_an_earlier_engine_is_gone_before_the_next_capture(gpu):
    """Otherwise the collector may free its graph during the capture, which CUDA then aborts."""
    case = Case(gpu, "cartpole")
    engine = case.engine(case.dqn())
    gc.collect()  # now it is old, and only a full collection finds it
    earlier, engine = weakref.ref(engine), None

    class Watching(DQN):
        def update(self, batch):
            assert earlier() is None
            return super().update(batch)

    case.engine(case.dqn(Watching))


def test_a_whole_run_on_the_fake_gpu_ends_with_the_weights_of_a_cpu_run(train, monkeypatch):
    def q_values():
        run = train("CartPole-v1", preset="cartpole", steps=200, warmup=100, target_every=30)
        return qfleet.load_policy(run).q_values(np.ones(4))

    expected = q_values()
    engine = mock.Mock(wraps=functools.partial(CudaEngine, batches=16, threads=1, polls=False))
    monkeypatch.setattr("qfleet_learner.learner.Engine", engine)
    with fake_gpu():
        np.testing.assert_array_equal(q_values(), expected)
    engine.assert_called_once()


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_run_learns_and_goes_on_on_the_cpu(tmp_path):
    quietly = {"in_process": True, "progress": False}
    run = qfleet.train(PixelCatch, device="cuda", steps=8000, seed=0, out=tmp_path, **quietly)
    assert qfleet.load_policy(run).evaluate(50, seed=0).mean > 0.8
    updates = run.status()["updates"]
    qfleet.resume(run, device="cpu", steps=8256, **quietly)
    assert run.status()["updates"] > updates
    assert qfleet.load_policy(run, device="cuda").evaluate(50, seed=0).mean > 0.6
