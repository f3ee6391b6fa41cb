"""Standard Atari preprocessing, for the peers that take a Gymnasium environment."""

import gymnasium as gym
from ale_py.env import AtariEnv
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation


def make_atari(game: str) -> gym.Env:
    """A game without sticky actions whose observations are uint8 [4, 84, 84]."""
    env = AtariEnv(
        game,
        frameskip=1,
        repeat_action_probability=0.0,
        max_num_frames_per_episode=108_000,
        obs_type="grayscale",
    )
    # Faster than the peers' own wrappers, which fetch every skipped frame in colour.
    return FrameStackObservation(AtariPreprocessing(env), 4)
