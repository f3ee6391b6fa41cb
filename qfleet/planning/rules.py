"""Settings that cannot go together."""

from collections.abc import Callable, Collection, Iterable

from qfleet_core.errors import QfleetError
from qfleet_core.settings.config import Config

BUDGET = ("steps", "episodes", "time", "until_score")
PLACEMENT = (
    *("actors", "shards", "device", "address", "in_process", "dashboard", "learner_threads"),
    *("precision", "actor_precision", "checkpoint_every", "keep_checkpoints", "eval_share"),
    "hang_timeout",
)
_FLEET = ("envs_per_actor", "actors", "shards")
_ATARI_ONLY = ("protocol", "frame_skip", "noop_max", "clip_rewards", "life_loss_terminal")

# Settings, what they need (it starts with the setting that decides), and the test for that.
_NEEDS: tuple[tuple[tuple[str, ...], str, Callable[[Config], bool]], ...] = (
    (("cut_returns",), "n_step is above 1", lambda c: c.n_step > 1),
    (("tau",), "target is polyak", lambda c: c.target == "polyak"),
    (("target_every",), "target is hard", lambda c: c.target == "hard"),
    (("atoms",), "distribution is c51 or quantile", lambda c: c.distribution != "off"),
    (("v_min", "v_max"), "distribution is c51", lambda c: c.distribution == "c51"),
    (("loss",), "distribution is off", lambda c: c.distribution == "off" or is_own(c.loss)),
    (("advantage_learning",), "distribution is off", lambda c: c.distribution == "off"),
    (
        ("double", "advantage_learning", "shift_share", "ramp_updates"),
        "loss is a built-in one",
        lambda c: not is_own(c.loss),
    ),
    (("optimizer_eps",), "optimizer is adam or an RMSProp", lambda c: c.optimizer != "sgd"),
    (("lr_decay_updates",), "optimizer is adam", lambda c: c.optimizer == "adam"),
    (("rmsprop_decay",), "optimizer is an RMSProp", lambda c: "rmsprop" in c.optimizer),
    (("activation", "layer_norm"), "hidden has layers", lambda c: bool(c.hidden)),
    (
        ("alpha", "beta", "beta_steps", "first_priority"),
        "replay is prioritized",
        lambda c: c.replay == "prioritized",
    ),
    (
        ("capacity", "warmup", "batch_size", "samples_per_insert", "segment_steps"),
        "replay is on",
        lambda c: c.replay != "off",
    ),
    (_FLEET, "replay is on", lambda c: c.replay != "off"),
    (
        ("epsilon_start", "epsilon_final", "epsilon_steps"),
        "exploration is linear",
        lambda c: c.exploration == "linear",
    ),
    (("address", "dashboard", "hang_timeout"), "in_process is off", lambda c: not c.in_process),
    (("until_score",), "eval_share is above 0", lambda c: c.eval_share > 0),
)

# Without a replay, each update learns from the one transition that has just happened.
NO_REPLAY = {"warmup": 0} | dict.fromkeys(
    (*("capacity", "batch_size", "samples_per_insert", "segment_steps"), *_FLEET),
    1,
)


def is_own(code: object) -> bool:
    """Whether a setting names the user's code rather than something built in."""
    return callable(code) or ":" in str(code)


def void_settings(config: Config, atari: bool) -> dict[str, str]:
    """The settings that have no effect, each with what it would take."""
    void = {key: need for keys, need, met in _NEEDS if not met(config) for key in keys}
    return void | dict.fromkeys(() if atari else _ATARI_ONLY, "the environment is an Atari game")


def dependents(keys: Collection[str]) -> set[str]:
    """The settings that these can make void."""
    return {key for settings, need, _ in _NEEDS if need.split()[0] in keys for key in settings}


def check(config: Config, given: Iterable[str], atari: bool) -> None:
    void = void_settings(config, atari)
    for key in given:
        if key in void and getattr(config, key) not in (None, NO_REPLAY.get(key)):
            raise QfleetError(f"{key} has no effect unless {void[key]}.")
    if config.replay != "off" and config.warmup > config.capacity:
        raise QfleetError(f"warmup ({config.warmup:,}) is above capacity ({config.capacity:,}).")
    if config.replay != "off" and config.shards > config.capacity:
        raise QfleetError(f"{config.shards} shards cannot share a capacity of {config.capacity}.")
    if config.v_min >= config.v_max:
        raise QfleetError(f"v_min ({config.v_min}) must be below v_max ({config.v_max}).")
    if config.until_score is not None and config.eval_episodes < 10:
        raise QfleetError("until_score needs eval_episodes of at least 10.")
