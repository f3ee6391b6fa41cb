"""EnvPool's Atari, played by a batched Nature network in torch. Nothing is stored."""

import envpool
import numpy as np
import torch
from meter import Figures, per_cpu_second, run_task
from torch import nn

EPSILON = 0.01


@torch.inference_mode()
def actor(game: str, seconds: float, envs: int = 16) -> Figures:
    # Its defaults are the standard preprocessing. More threads would add only hand-over costs.
    pool = envpool.make_gymnasium(
        game.title().replace("_", "") + "-v5",
        num_envs=envs,
        num_threads=1,
        repeat_action_probability=0.0,
    )
    num_actions = int(pool.action_space.n)
    # Convolutions on a CPU are faster in this layout.
    network = _nature_network(num_actions).to(memory_format=torch.channels_last)
    rng = np.random.default_rng(0)
    stacks, _ = pool.reset()

    def work() -> int:
        nonlocal stacks
        inputs = torch.from_numpy(stacks).to(torch.float32, memory_format=torch.channels_last)
        greedy = network(inputs.div_(255)).argmax(dim=1).numpy()
        explore = rng.random(envs) < EPSILON
        stacks, *_ = pool.step(np.where(explore, rng.integers(num_actions, size=envs), greedy))
        return envs

    return {"steps_per_cpu_second": per_cpu_second(work, seconds)}


def _nature_network(num_actions: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(4, 32, 8, stride=4),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 64, 4, stride=2),
        nn.ReLU(inplace=True),
        nn.Conv2d(64, 64, 3),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(64 * 7 * 7, 512),
        nn.ReLU(inplace=True),
        nn.Linear(512, num_actions),
    )


if __name__ == "__main__":
    run_task(actor)
