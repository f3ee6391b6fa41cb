"""Settings that cannot go together."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from qfleet_core.errors import QfleetError
from qfleet_core.settings.config import ATARI_ONLY, Config

BUDGET = ("steps", "episodes", "time", "until_score")
PLACEMENT = (
    *("actors", "shards", "device", "address", "in_process", "dashboard", "learner_threads"),
    *("precision", "actor_precision", "checkpoint_every", "keep_checkpoints", "eval_share"),
    *("hang_timeout", "env_processes", "one_env", "eval_every", "trackers"),
)
_FLEET = ("envs_per_actor", "actors", "shards")
_BINNED = ("c51", "hl_gauss")  # their outputs are logits over fixed returns

# Without a replay, each update learns from the one transition that has just happened.
NO_REPLAY = {"warmup": 0} | dict.fromkeys(
    ("capacity", "batch_size", "samples_per_insert", "segment_steps", *_FLEET), 1
)
ONE_ENV = {"actors": 1, "envs_per_actor": 1, "until_score": None, "eval_every": None}


def is_own(code: object) -> bool:
    """Whether a setting names the user's code rather than something built in."""
    return callable(code) or ":" in str(code)


class _Need(NamedTuple):
    settings: tuple[str, ...]  # that have no effect unless it is met
    deciders: tuple[str, ...]  # the settings that can void them
    met: Callable[[Config], bool]
    text: str


def _suits_munchausen(config: Config) -> bool:
    """It adds to the head's outputs, so those must be returns."""
    own = any(map(is_own, (config.head, config.target_rule, config.loss)))
    return config.distribution not in _BINNED and not own


_KIND_OF_HEAD = ("distribution", "head")
_DECIDE_MUNCHAUSEN = (*_KIND_OF_HEAD, "target_rule", "loss")
_NEEDS = (
    _Need(
        ("life_loss_penalty",),
        ("life_loss_terminal",),
        lambda c: c.life_loss_terminal,
        "life_loss_terminal is on",
    ),
    _Need(("cut_returns",), ("n_step",), lambda c: c.n_step > 1, "n_step is above 1"),
    _Need(("tau",), ("target",), lambda c: c.target == "polyak", "target is polyak"),
    _Need(("target_every",), ("target",), lambda c: c.target == "hard", "target is hard"),
    _Need(
        ("atoms",),
        _KIND_OF_HEAD,
        lambda c: c.distribution in (*_BINNED, "quantile") or is_own(c.head),
        "distribution is c51, hl_gauss or quantile",
    ),
    _Need(
        ("v_min", "v_max"),
        _KIND_OF_HEAD,
        lambda c: c.distribution in _BINNED or is_own(c.head),
        "distribution is c51 or hl_gauss",
    ),
    _Need(
        ("iqn_samples",),
        _KIND_OF_HEAD,
        lambda c: c.distribution == "iqn" and not is_own(c.head),
        "distribution is iqn",
    ),
    _Need(
        ("dueling_streams",),
        ("dueling", "hidden", "head"),
        lambda c: c.dueling and bool(c.hidden) and not is_own(c.head),
        "dueling is on, hidden has layers and head is a built-in one",
    ),
    _Need(
        ("munchausen",),
        _DECIDE_MUNCHAUSEN,
        _suits_munchausen,
        "the head, the target rule and the loss are built-in ones, "
        "and distribution is not c51 or hl_gauss",
    ),
    _Need(
        ("munchausen_temperature",),
        ("munchausen", *_DECIDE_MUNCHAUSEN),
        lambda c: c.munchausen > 0 and _suits_munchausen(c),
        "munchausen is above 0",
    ),
    # Both widen the action gaps, and together they would do so without end.
    _Need(("advantage_learning",), ("munchausen",), lambda c: not c.munchausen, "munchausen is 0"),
    _Need(
        ("loss",),
        _KIND_OF_HEAD,
        lambda c: c.distribution == "off" or is_own(c.loss) or is_own(c.head),
        "distribution is off",
    ),
    _Need(
        ("advantage_learning",),
        ("distribution",),
        lambda c: c.distribution in ("off", "hl_gauss"),
        "distribution is off or hl_gauss",
    ),
    _Need(
        ("distribution", "advantage_learning"),
        ("head",),
        lambda c: not is_own(c.head),
        "head is a built-in one",
    ),
    _Need(
        ("double", "advantage_learning"),
        ("target_rule",),
        lambda c: not is_own(c.target_rule),
        "target_rule is a built-in one",
    ),
    _Need(
        ("double", "advantage_learning", "target_rule", "shift_share", "ramp_updates"),
        ("loss",),
        lambda c: not is_own(c.loss),
        "loss is a built-in one",
    ),
    _Need(
        ("optimizer_eps",),
        ("optimizer",),
        lambda c: c.optimizer != "sgd",
        "optimizer is adam, muon or an RMSProp",
    ),
    _Need(
        ("lr_decay_updates",),
        ("optimizer",),
        lambda c: c.optimizer in ("adam", "muon"),
        "optimizer is adam or muon",
    ),
    _Need(
        ("rmsprop_decay",),
        ("optimizer",),
        lambda c: "rmsprop" in c.optimizer,
        "optimizer is an RMSProp",
    ),
    _Need(
        ("impala_width", "spectral_norm"),
        ("network",),
        lambda c: c.network == "impala",
        "network is impala",
    ),
    _Need(("activation", "layer_norm"), ("hidden",), lambda c: bool(c.hidden), "hidden has layers"),
    _Need(
        ("alpha", "beta", "beta_steps", "first_priority"),
        ("replay",),
        lambda c: c.replay == "prioritized",
        "replay is prioritized",
    ),
    _Need(tuple(NO_REPLAY), ("replay",), lambda c: c.replay != "off", "replay is on"),
    _Need(
        ("epsilon_start", "epsilon_final", "epsilon_steps"),
        ("exploration",),
        lambda c: c.exploration in ("linear", "exponential"),
        "exploration is linear or exponential",
    ),
    _Need(
        ("epsilon_until",), ("exploration",), lambda c: c.exploration != "off", "exploration is on"
    ),
    _Need(
        ("address", "dashboard", "hang_timeout"),
        ("in_process",),
        lambda c: not c.in_process,
        "in_process is off",
    ),
    _Need(
        tuple(ONE_ENV), ("one_env",), lambda c: not c.one_env, "two environments can run at once"
    ),
    _Need(
        ("scale_rewards",),
        _KIND_OF_HEAD,
        lambda c: c.distribution not in _BINNED and not is_own(c.head),
        "the head is a built-in one other than c51 and hl_gauss",
    ),
    _Need(("anchor",), ("from_run",), lambda c: bool(c.from_run), "from_run is set"),
    _Need(("anchor_updates",), ("anchor",), lambda c: c.anchor > 0, "anchor is above 0"),
    _Need(
        ("gamma_start", "anchor"), ("loss",), lambda c: not is_own(c.loss), "loss is a built-in one"
    ),
    _Need(
        ("gamma_steps",),
        ("gamma_start", "loss"),
        lambda c: c.gamma_start is not None and not is_own(c.loss),
        "gamma_start is set",
    ),
    _Need(
        ("shift_pixels",),
        ("shift_share", "loss"),
        lambda c: c.shift_share > 0 and not is_own(c.loss),
        "shift_share is above 0",
    ),
    _Need(("network_args",), ("network",), lambda c: is_own(c.network), "network is your own"),
    _Need(("loss_args",), ("loss",), lambda c: is_own(c.loss), "loss is your own"),
    _Need(("eval_share",), ("eval_every",), lambda c: not c.eval_every, "eval_every is off"),
    _Need(
        ("until_score",),
        ("eval_share",),
        lambda c: bool(c.eval_share or c.eval_every),
        "eval_share is above 0",
    ),
)


def void_settings(config: Config, atari: bool) -> dict[str, str]:
    """The settings that have no effect, each with what it would take."""
    void = {key: need.text for need in _NEEDS if not need.met(config) for key in need.settings}
    return void | dict.fromkeys(() if atari else ATARI_ONLY, "the environment is an Atari game")


def without_void(config: Config, atari: bool) -> Config:
    """Void settings go back to their defaults, so that no part need ask whether one holds."""
    void = void_settings(config, atari)
    kept = {key: value for key, value in config.given().items() if key not in void}
    return Config(
        **kept | (NO_REPLAY if config.replay == "off" else {}) | (ONE_ENV if config.one_env else {})
    )


def dependents(keys: Collection[str]) -> set[str]:
    """The settings that these can make void."""
    return {key for need in _NEEDS if set(need.deciders) & set(keys) for key in need.settings}


def check(config: Config, given: Iterable[str], atari: bool) -> None:
    void = void_settings(config, atari)
    for key in given:
        if key in void and getattr(config, key) not in (None, {}, NO_REPLAY.get(key)):
            raise QfleetError(f"{key} has no effect unless {void[key]}.")
    if config.replay != "off" and config.warmup > config.capacity:
        raise QfleetError(f"warmup ({config.warmup:,}) is above capacity ({config.capacity:,}).")
    if config.replay != "off" and config.shards > config.capacity:
        raise QfleetError(f"{config.shards} shards cannot share a capacity of {config.capacity}.")
    if config.v_min >= config.v_max:
        raise QfleetError(f"v_min ({config.v_min}) must be below v_max ({config.v_max}).")
    if config.until_score is not None and config.eval_episodes < 10:
        raise QfleetError("until_score needs eval_episodes of at least 10.")
