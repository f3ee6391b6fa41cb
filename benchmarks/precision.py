"""What lower precision changes for a trained agent: `--run` names its folder."""

from collections.abc import Callable

import numpy as np
import torch

import qfleet
from benchmarks.options import Options
from qfleet.policy import Policy, playing
from qfleet_actors.acting import actor_inference
from qfleet_actors.evaluator import play
from qfleet_actors.int8.audit import value_lost
from qfleet_actors.quantized import QuantizedInference
from qfleet_actors.scores import Scores
from qfleet_core.settings.config import Config

_EPISODES = 8
_KEPT_EVERY = 10  # steps


def measure(options: Options) -> dict:
    if not options.run:
        raise SystemExit("Name a run whose actors use 8 bits: --run RUN")
    torch.set_num_threads(1)
    policy = qfleet.load_policy(options.run)
    config = policy.evaluation_config(_EPISODES, 0.01, 0, {})
    acting = actor_inference(
        config.replace(actor_precision="auto", envs_per_actor=_EPISODES), policy.spec
    )
    if not isinstance(acting, QuantizedInference):
        raise SystemExit("This run's network is not one that actors run in 8 bits.")
    acting.network.set_noise(False)
    weights = policy.network.weights(0)
    kept: list[tuple[np.ndarray, np.ndarray]] = []
    turns = 0

    def in_8_bits(observations: np.ndarray) -> np.ndarray:
        nonlocal turns
        if turns * _EPISODES % acting.steps_between_loads == 0:  # as an actor calibrates anew
            acting.load(weights)
        turns += 1
        batch = np.resize(observations, (_EPISODES, *policy.spec.shape))  # some games have ended
        q_values = acting(batch)[: len(observations)]
        if turns % _KEPT_EVERY == 0 and len(observations) == _EPISODES:
            kept.append((batch, q_values.argmax(1)))
        return q_values

    def again(bf16: bool) -> np.ndarray:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            return np.concatenate([policy.batch_q_values(batch) for batch, _ in kept])

    scores = _scores(policy, config, in_8_bits)
    exact, chosen = again(bf16=False), np.concatenate([actions for _, actions in kept])
    figures = {
        "states": len(exact),
        "fp32": _scores(policy, config, policy.batch_q_values),
        "int8": scores | _agreement(exact, chosen) | {"events": len(acting.events)},
    }
    if torch.cpu._is_avx512_bf16_supported():  # elsewhere it would take many minutes
        figures["bf16"] = _agreement(exact, again(bf16=True).argmax(1))
    return figures


def _scores(policy: Policy, config: Config, q_values: Callable) -> dict[str, float]:
    rng, result = np.random.default_rng(0), Scores()
    with playing(config, policy.spec, range(_EPISODES), rng) as envs:
        for _ in play(envs, q_values, config, rng, result):
            pass
    error = float(np.std(result.scores, ddof=1) / _EPISODES**0.5)
    return {"score": result.mean, "standard_error": error}


def _agreement(exact: np.ndarray, actions: np.ndarray) -> dict[str, float]:
    lost, gained = value_lost(exact, actions)
    return {
        "same_action": float(np.mean(lost == 0)),
        "percent_lost_of_the_gain_over_random": float(100 * lost.sum() / gained.sum()),
        "q_given_up_per_1000_steps": 1000 * float(lost.mean()),
    }
