"""The work that every replay peer is given: prioritised 3-step transitions from a recording.

A transition is a window of 7 frames, whose first 4 are the observation and whose last 4 are the
observation 3 steps later. Windows run on across the ends of episodes, which spares the peers the
padding of an episode's first stacks.
"""

import numpy as np

STACK = 4
N_STEP = 3
WINDOW = STACK + N_STEP
GAMMA = 0.99
ALPHA = 0.6
BATCH = 512


def load_recording(path: str) -> tuple[np.ndarray, np.ndarray]:
    """Return frames [N, 84, 84] and, for each step, [action, 3-step return, discount]."""
    with np.load(path) as data:
        frames, actions, rewards, ends = (data[k] for k in ("frames", "actions", "rewards", "ends"))
    returns = np.zeros(len(frames))
    discounts = np.ones(len(frames))
    for k in range(N_STEP):
        returns += discounts * np.roll(rewards, -k)
        discounts *= GAMMA * ~np.roll(ends, -k)
    return frames, np.stack([actions, returns, discounts], axis=1).astype(np.float32)


def new_priorities(rng: np.random.Generator) -> np.ndarray:
    """Stand-ins for the TD errors of one batch."""
    return rng.uniform(0.01, 1.0, BATCH)
