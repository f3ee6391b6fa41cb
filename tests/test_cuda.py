"""The GPU path. `make gpu-check` runs these."""

import numpy as np
import pytest
import torch

import qfleet
from probes import PixelCatch, draw_of_play, plan_for
from qfleet_learner.cuda_engine import CudaEngine
from qfleet_learner.engine import Engine
from qfleet_learner.update import DQN

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]
BATCH, BATCHES = 32, 4


def learn(plan, draws, device, captured=True):
    torch.manual_seed(0)
    dqn = DQN(plan.config, plan.spec, torch.device(device))
    start = {name: t.cpu().clone() for name, t in dqn.state().items()}
    if device == "cuda":
        engine = CudaEngine(dqn, plan.spec, 0, BATCHES, threads=2)
        assert engine._graph is not None
        engine._graph = engine._graph if captured else None
    else:
        engine = Engine(dqn, plan.spec, 0)
    lessons = [lesson for draw in draws for lesson in engine.learn(draw, 0.5)] + engine.finish()
    assert [lesson.draw for lesson in lessons] == draws
    networks = [name for name in start if not name.startswith("optimizer")]
    moved = torch.cat([(dqn.state()[name].cpu() - start[name]).flatten() for name in networks])
    return np.concatenate([lesson.priorities for lesson in lessons]), moved


def draws_for(plan):
    return [
        draw_of_play(plan, batches * BATCH, seed=i) for i, batches in enumerate((4, 1, 3, 4, 2))
    ]


def distance(a, b):
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "fast", "target_every": 3, "shift_share": 0},
        {"preset": "apex", "target_every": 3},
        {"preset": "rainbow", "noise": 0, "target": "polyak"},
        {"preset": "nature", "distribution": "quantile"},
    ],
    ids=lambda settings: settings["preset"],
)
def test_captured_updates_equal_eager_ones(settings):
    plan = plan_for("seaquest", batch_size=BATCH, device="cuda", **settings)
    draws = draws_for(plan)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        captured, eager = learn(plan, draws, "cuda"), learn(plan, draws, "cuda", captured=False)
    assert distance(captured[0], eager[0]) < 1e-4
    assert distance(captured[1], eager[1]) < 1e-3


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.02), ("bf16", 0.2)])
@pytest.mark.parametrize("preset", ["fast", "apex"])
def test_the_gpu_learns_what_the_cpu_learns(preset, precision, tolerance):
    settings = {"preset": preset, "batch_size": BATCH, "optimizer": "sgd", "lr": 1e-3}
    settings["shift_share"] = 0  # each device draws its own shifts
    on_gpu = plan_for("seaquest", device="cuda", precision=precision, **settings)
    on_cpu = plan_for("seaquest", device="cpu", precision="fp32", **settings)
    draws = draws_for(on_cpu)
    ours, reference = learn(on_gpu, draws, "cuda"), learn(on_cpu, draws, "cpu")
    assert distance(ours[0], reference[0]) < tolerance
    assert distance(ours[1], reference[1]) < tolerance


@pytest.mark.parametrize("preset", ["rainbow", "fast"])
def test_a_captured_update_draws_new_noise_and_shifts(preset):
    plan = plan_for("seaquest", preset=preset, lr=1e-20, ramp_updates=None, device="cuda")
    draw = draw_of_play(plan, BATCH, seed=0)
    first, second = learn(plan, [draw, draw], "cuda")[0].reshape(2, -1)
    assert not np.allclose(first, second, rtol=0, atol=1e-6)


def test_a_gpu_run_learns_and_goes_on_on_the_cpu(tmp_path):
    quietly = {"in_process": True, "progress": False}
    run = qfleet.train(PixelCatch, device="cuda", steps=8000, seed=0, out=tmp_path, **quietly)
    assert qfleet.load_policy(run).evaluate(50, seed=0).mean > 0.8
    updates = run.status()["updates"]
    qfleet.resume(run, device="cpu", steps=8256, **quietly)
    assert run.status()["updates"] > updates
    assert qfleet.load_policy(run, device="cuda").evaluate(50, seed=0).mean > 0.6
