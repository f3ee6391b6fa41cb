"""What an environment's wrappers mean for its scores."""

from collections.abc import Iterator

import gymnasium
from gymnasium import wrappers

from qfleet_core.errors import QfleetError

_NORMALISERS = {
    wrappers.NormalizeReward: "hides the true scores",
    wrappers.NormalizeObservation: "gives each instance statistics that no checkpoint keeps",
}
_KEEP_REWARDS = (
    *(gymnasium.ObservationWrapper, gymnasium.ActionWrapper, wrappers.TimeLimit),
    *(wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, wrappers.RecordEpisodeStatistics),
    wrappers.FrameStackObservation,
)


def refuse_normalisers(env: gymnasium.Env) -> None:
    for layer in _layers(env):
        for kind, harm in _NORMALISERS.items():
            if isinstance(layer, kind) and layer.update_running_mean:  # type: ignore[attr-defined]
                raise QfleetError(
                    f"The wrapper {kind.__name__} {harm}. Remove it: qfleet scales rewards and "
                    "observations itself, and saves the scales with the weights."
                )


def reward_threshold(env: gymnasium.Env) -> float | None:
    """The score that counts as solved, if the rewards are those that it was registered for."""
    own = env.unwrapped.spec
    if own is None or env.spec is None or not (registered := gymnasium.registry.get(own.id)):
        return None
    changed = {k for k, v in own.kwargs.items() if repr(v) != repr(registered.kwargs.get(k))}
    if changed - {"render_mode"} or env.spec.max_episode_steps != registered.max_episode_steps:
        return None
    harmless = {gymnasium.Wrapper.step, *(kind.step for kind in _KEEP_REWARDS)}
    kept = all(type(layer).step in harmless for layer in _layers(env))
    return registered.reward_threshold if kept else None


def _layers(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
