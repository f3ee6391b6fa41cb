"""The environments of `benchmarks tasks` that no Gymnasium id names, for qfleet and its peers."""

import gymnasium


def door_key() -> gymnasium.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gymnasium.make("MiniGrid-DoorKey-5x5-v0"))


def breakout() -> gymnasium.Env:
    return _minatar("breakout")


def space_invaders() -> gymnasium.Env:
    return _minatar("space_invaders")


def _minatar(game: str) -> gymnasium.Env:
    from minatar.gym import BaseEnv

    return BaseEnv(game, use_minimal_action_set=True)
