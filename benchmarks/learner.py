"""The learner, fed by real shards, against a plain PyTorch loop: samples a second.

On a GPU it also times the `btr` learner, in the frames a second that it could keep up with.
"""

import copy
import dataclasses
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import rig
from benchmarks.options import Options
from qfleet.planning import hardware
from qfleet.planning.plan import Plan
from qfleet.planning.presets import PRESETS
from qfleet_core.roles import REAL_TIME, Directive
from qfleet_learner.learner import Learner
from qfleet_replay.reader import Reader
from qfleet_replay.sockets import SocketLinks

BATCH = 512


def measure(options: Options) -> dict:
    plan = rig.apex("seaquest")
    device, played = plan.config.device, rig.random_play(plan)
    rates = {"qfleet": qfleet_rate(plan, played, options.seconds)}
    if options.peers:
        torch.set_num_threads(_threads(plan))
        for name, where in (("eager", "cpu"), ("eager_with_frames_on_the_device", device)):
            rates[name] = _per_second(_eager_loop(plan, played, where), options.seconds)
    btr = {"btr_frames_per_second": btr_rate(options.seconds)} if device == "cuda" else {}
    return btr | {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "samples_per_second": rates,
        "qfleet_over": {name: rates["qfleet"] / rates[name] for name in rates if name != "qfleet"},
    }


def btr_rate(seconds: float, **settings: object) -> float:
    """The frames a second that would keep the learner busy at the preset's replay ratio."""
    unpaced = {"preset": "btr", "samples_per_insert": "off", "warmup": 0}
    plan = rig.apex("breakout", **unpaced | settings)
    samples = qfleet_rate(plan, rig.random_play(plan), seconds)
    return samples / PRESETS["btr"]["samples_per_insert"] * plan.config.frame_skip


def _threads(plan: Plan) -> int:
    return hardware.learner_threads(plan.config, plan.spec, plan.hardware.cores)


def qfleet_rate(plan: Plan, played: rig.RandomPlay, seconds: float) -> float:
    plan = dataclasses.replace(plan, config=plan.config.replace(learner_threads=_threads(plan)))
    torch.set_num_threads(_threads(plan) if plan.config.device == "cpu" else 1)
    with rig.shards(plan) as servers:
        rig.fill(servers, played, plan.config.capacity)
        reader = Reader(SocketLinks(), len(servers), np.random.default_rng(0))
        learner = Learner(plan.config, plan.spec, reader, lambda weights: None, REAL_TIME)
        learner.direct(Directive(shards=tuple(server.address for server in servers)))

        def learn() -> int:
            before = learner.updates
            while learner.updates == before:
                rig.work(learner)
            return (learner.updates - before) * plan.config.batch_size

        rate = _per_second(learn, seconds)
        learner.close()
    return rate


def _per_second(work: Callable[[], int], seconds: float) -> float:
    work()
    for length in (1.0, seconds):  # a warm-up, then the measurement
        started, samples = time.monotonic(), 0
        while time.monotonic() - started < length:
            samples += work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return samples / (time.monotonic() - started)


def _eager_loop(plan: Plan, played: rig.RandomPlay, where: str) -> Callable[[], int]:
    """The same update as people write it, from uncompressed frames and with no priority tree."""
    device, actions = plan.config.device, plan.spec.actions
    torch.backends.cudnn.benchmark = True
    online = nn.Sequential(
        *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3, 1), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
        nn.Linear(512, 1 + actions),
    ).to(device)
    target = copy.deepcopy(online)
    optimizer = torch.optim.RMSprop(online.parameters(), 6.25e-5, 0.95, 1.5e-7, centered=True)
    data = {name: torch.from_numpy(array).to(where) for name, array in played.arrays.items()}
    window = torch.arange(7, device=where)

    def q(network: nn.Module, frames: Tensor) -> Tensor:
        out = network(frames / 255)
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdim=True)

    def update() -> int:
        at = torch.randint(len(data["frames"]) - 7, (BATCH,), device=where)
        frames = data["frames"].index_select(0, (at[:, None] + window).flatten())
        frames = frames.to(device).unflatten(0, (BATCH, 7))
        action, reward, end = (
            data[key][at + 3].to(device) for key in ("actions", "rewards", "ends")
        )
        with torch.no_grad():
            best = q(online, frames[:, 3:]).argmax(1, keepdim=True)
            y = reward + 0.99**3 * ~end * q(target, frames[:, 3:]).gather(1, best)[:, 0]
        taken = q(online, frames[:, :4]).gather(1, action[:, None])[:, 0]
        optimizer.zero_grad()
        nn.functional.huber_loss(taken, y).backward()
        nn.utils.clip_grad_norm_(online.parameters(), 40)
        optimizer.step()
        (y - taken.detach()).abs().cpu()  # the new priorities
        return BATCH

    return update
