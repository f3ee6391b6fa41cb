"""Named sets of values. What a preset leaves out has the default of `Config`."""

import math
from typing import Any

from qfleet_core.data.spec import Spec
from qfleet_core.settings.config import Config

Settings = dict[str, Any]

_DEEPMIND: Settings = {
    "batch_size": 32,
    "samples_per_insert": 8,
    "capacity": 1_000_000,
    "warmup": 50_000,
    "epsilon_final": 0.1,
    "epsilon_steps": 1_000_000,
    "lr": 2.5e-4,
    "optimizer_eps": 0.01 / 32**2,  # 0.01 on a loss summed over the batch
    "eval_epsilon": 0.05,
    "eval_episodes": 30,
    "eval_max_steps": 18_000 // 4,
}

_HISTOGRAM: Settings = {"distribution": "hl_gauss", "v_min": -20, "v_max": 100}

_FAST: Settings = _HISTOGRAM | {
    "network": "sparse_pool",
    "hidden": (256,),
    "layer_norm": True,
    "normalize": True,
    "dueling": True,
    "n_step": 5,
    "replay": "prioritized",
    "alpha": 0.5,
    "first_priority": "max",
    "gamma_start": 0.97,
    "gamma_steps": 150_000,
    "optimizer": "muon",
    "optimizer_eps": 2e-4,
    "batch_size": 64,
    "target_every": 25,
    "average_updates": 200,
    "advantage_learning": 0.8,
    "shift_share": 1,
    "shift_pixels": 2,
    "ramp_updates": 5_000,
    "lr": 1.2e-3,
    "lr_decay_updates": 3_000,
    "life_loss_terminal": True,
    "life_loss_penalty": 1,
    "samples_per_insert": 4,
    "capacity": 500_000,
    "warmup": 3_000,
    "epsilon_final": 0.005,
    "epsilon_steps": 15_000,
    "steps": 10_000_000,
}

_VECTOR: Settings = {
    "hidden": (128, 128),
    "layer_norm": True,
    "normalize": "running",
    "scale_rewards": True,
    "dueling": True,
    "double": True,
    "gamma_start": 0.9,
    "gamma_steps": 30_000,
    "n_step": 5,
    "cut_returns": True,
    "loss": "mse",
    "replay": "prioritized",
    "alpha": 0.5,
    "first_priority": "max",
    "lr": 1.5e-3,
    "lr_decay_updates": 2_000,
    "max_grad_norm": 10,
    "batch_size": 128,
    "samples_per_insert": 16,
    "target_every": 25,
    "capacity": 200_000,
    "warmup": 1_000,
    "epsilon_final": 0.02,
    "epsilon_steps": 15_000,
    "steps": 500_000,
}

PRESETS: dict[str, Settings] = {
    "fast": _FAST,
    "long": _FAST | {"capacity": 1_000_000, "warmup": 10_000, "epsilon_steps": 50_000},
    "vector": _VECTOR,
    "grid": _VECTOR
    | {
        "network": "sparse_grid",
        "hidden": (128,),
        "shift_share": 0.5,
        "n_step": 3,
        "gamma_steps": 300_000,
        "lr": 2e-3,
        "lr_decay_updates": 3_000,
        "target_every": 10,
        "envs_per_actor": 32,
        "samples_per_insert": 5,
        "epsilon_final": 0.01,
        "steps": 2_000_000,
    },
    "image": _VECTOR
    | {
        "network": "small",
        "hidden": (256,),
        "lr": 1e-3,
        "lr_decay_updates": 10_000,
        "batch_size": 64,
        "samples_per_insert": 8,
        "target_every": 50,
        "capacity": 100_000,
        "steps": 1_000_000,
    },
    "dqn2013": _DEEPMIND
    | {
        "network": "dqn2013",
        "hidden": (256,),
        "loss": "mse",
        "optimizer": "rmsprop",
        "target": "off",
        "steps": 10_000_000,
    },
    "nature": _DEEPMIND
    | {
        "network": "nature",
        "hidden": (512,),
        "optimizer": "centered_rmsprop",
        "target_every": 10_000,
        "life_loss_terminal": True,
        "steps": 50_000_000,
    },
    "apex": {
        "network": "nature",
        "hidden": (512,),
        "dueling": True,
        "double": True,
        "n_step": 3,
        "replay": "prioritized",
        "alpha": 0.6,
        "beta": 0.4,
        "batch_size": 512,
        "capacity": 2_000_000,
        "warmup": 50_000,
        "target_every": 2_500,
        "optimizer": "centered_rmsprop",
        "lr": 6.25e-5,
        "optimizer_eps": 1.5e-7,
        "max_grad_norm": 40,
        "exploration": "ladder",
        "samples_per_insert": "off",
        "steps": 1_000_000_000,
    },
    "rainbow": {
        "network": "nature",
        "hidden": (512,),
        "dueling": True,
        "double": True,
        "distribution": "c51",
        "noise": 0.5,
        "exploration": "off",
        "n_step": 3,
        "replay": "prioritized",
        "alpha": 0.5,
        "beta": 0.4,
        "beta_steps": 50_000_000,
        "first_priority": "max",
        "lr": 6.25e-5,
        "optimizer_eps": 1.5e-4,
        "batch_size": 32,
        "samples_per_insert": 8,
        "capacity": 1_000_000,
        "warmup": 20_000,
        "target_every": 2_000,
        "life_loss_terminal": True,
        "steps": 50_000_000,
    },
    "btr": {
        "protocol": "sticky",
        "network": "impala",
        "impala_width": 2,
        "spectral_norm": True,
        "hidden": (512,),
        "dueling": True,
        "dueling_streams": True,
        "noise": 0.5,
        "distribution": "iqn",
        "munchausen": 0.9,
        "gamma": 0.997,
        "n_step": 3,
        "replay": "prioritized",
        "alpha": 0.2,
        "beta": 0.45,
        "first_priority": "max",
        "lr": 1e-4,
        "optimizer_eps": 0.005 / 256,
        "max_grad_norm": 10,
        "batch_size": 256,
        "samples_per_insert": 4,
        "capacity": 2**20,
        "warmup": 200_000,
        "target_every": 500,
        "exploration": "exponential",
        "epsilon_final": 0.01,
        "epsilon_steps": 2_000_000,
        "epsilon_until": 25_000_000,
        "eval_epsilon": 0.01,
        "steps": 50_000_000,
    },
    "cartpole": {
        "hidden": (128, 128),
        "loss": "mse",
        "lr": 2e-3,
        "batch_size": 64,
        "samples_per_insert": 64,
        "capacity": 10_000,
        "warmup": 500,
        "target_every": 50,
        "epsilon_final": 0.05,
        "epsilon_steps": 5_000,
        "envs_per_actor": 1,
        "broadcast_every": 1,
        "episodes": 600,
    },
    "gridworld": {
        "hidden": (64,),
        "activation": "tanh",
        "init_std": (0.5, 0.1),
        "gamma": 0.9,
        "optimizer": "sgd",
        "lr": 0.05,
        "batch_size": 32,
        "samples_per_insert": 32,
        "capacity": 10_000,
        "warmup": 32,
        "target_every": 500,
        "epsilon_final": 0.1,
        "epsilon_steps": 9_000,  # max(0.1, 1 - t / 10,000)
        "envs_per_actor": 1,
        "broadcast_every": 1,
        "steps": 20_000,
    },
}

_GRID_SIDE = 15  # up to which bytes are more likely cells than pixels
_JOYSTICK_ACTIONS = 9
# From how many steps on `long` is taken, and the steps that a second of the budget buys.
_LONG_FROM = {"cpu": 3_000_000, "cuda": 300_000}
_STEPS_A_SECOND = {"cpu": 1_500, "cuda": 5_000}


def recipe_for(asked: Config, spec: Spec, device: str) -> str:
    """The preset for a run that names none."""
    if spec.kind != "atari":
        pictures = [part for part in spec.parts if part.has_images]
        grids = [p.dtype == "uint8" and max(p.input_shape[1:]) <= _GRID_SIDE for p in pictures]
        return "grid" if grids and all(grids) and "network" not in asked.given() else spec.kind
    if device == "cpu" and (asked.until_score is not None or asked.episodes):
        return "fast"  # it may end at any moment
    steps = min(asked.steps or math.inf, (asked.time or math.inf) * _STEPS_A_SECOND[device])
    return "long" if steps >= _LONG_FROM[device] else "fast"


def preset_for(name: str, spec: Spec, game: str | None) -> Settings:
    """A preset's values, with the habits of this kind of environment beneath them."""
    habits: Settings = {"eval_epsilon": 0.001} if game else {}
    values = habits | PRESETS[name]
    if name == "dqn2013" and game == "space_invaders":
        values["frame_skip"] = 3  # the lasers blink with a period of 4
    if name == "grid" and (spec.mask or spec.actions > _JOYSTICK_ACTIONS):
        values["shift_share"] = 0  # the actions may be cells, which a shift would not move
    if not spec.has_images:
        values |= {"network": "mlp", "shift_share": 0}
    return values


def fit_head(values: Settings, asked: Config, atari: bool) -> Settings:
    """A preset's histogram is for clipped rewards, and gives way to what needs plain Q-values."""
    given = asked.given()
    plain = (asked.head, asked.target_rule, asked.munchausen, asked.scale_rewards, "loss" in given)
    suits = atari and asked.clip_rewards and not any(plain)
    if "distribution" in given:
        suits = asked.distribution == "hl_gauss"
    if suits or values.get("distribution") != "hl_gauss":
        return values
    return {key: value for key, value in values.items() if key not in _HISTOGRAM}


def fit_to_budget(values: Settings, steps: int | None) -> Settings:
    """With no preset named, a short run gets schedules that it can finish."""
    if not steps:
        return values
    limits = {"warmup": steps // 5} | dict.fromkeys(
        ("epsilon_steps", "gamma_steps"), max(1, steps // 2)
    )
    return values | {key: min(values[key], limits[key]) for key in limits.keys() & values.keys()}
