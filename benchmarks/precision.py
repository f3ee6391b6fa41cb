"""What lower precision changes for a trained agent: `--run` names its folder."""

import numpy as np
import torch

import qfleet
from benchmarks.options import Options
from qfleet_actors.acting import actor_inference
from qfleet_actors.envs.batch import EnvBatch
from qfleet_actors.evaluator import play
from qfleet_actors.scores import Scores

_EPISODES = 16


def measure(options: Options) -> dict:
    if not options.run:
        raise SystemExit("Name a run with the nature or dqn2013 torso: --run RUN")
    torch.set_num_threads(1)
    policy = qfleet.load_policy(options.run)
    config = policy.evaluation_config(_EPISODES, 0.01, 0, {}).replace(actor_precision="auto")
    quantized = actor_inference(config, policy.spec)
    quantized.network.set_noise(False)
    quantized.load(policy.network.weights(0))

    def in_bf16(observations: np.ndarray) -> np.ndarray:
        with torch.autocast("cpu", torch.bfloat16):
            return policy.batch_q_values(observations)

    figures: dict = {}
    states: list[np.ndarray] = []
    for name, q_values in (("fp32", policy.batch_q_values), ("int8", quantized)):
        rng, result = np.random.default_rng(0), Scores()
        envs = EnvBatch(config, policy.spec, range(_EPISODES), rng)
        for step, _ in enumerate(play(envs, q_values, config, rng, result)):
            if name == "fp32" and step % 20 == 0:
                states.append(envs.observations.copy())
        error = float(np.std(result.scores, ddof=1) / _EPISODES**0.5)
        figures[name] = {"score": result.mean, "standard_error": error}

    exact = np.concatenate([policy.batch_q_values(batch) for batch in states])
    for name, q_values in (("int8", quantized), ("bf16", in_bf16)):
        chosen = np.concatenate([q_values(batch).argmax(1) for batch in states])
        given_up = exact.max(1) - exact[np.arange(len(exact)), chosen]
        figures.setdefault(name, {})["same_action"] = float(np.mean(given_up == 0))
        figures[name]["q_given_up_per_1000_steps"] = 1000 * float(given_up.mean())
    return figures
