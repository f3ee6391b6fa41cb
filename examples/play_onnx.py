"""Play from a file that `qfleet export` wrote, with neither qfleet nor Ray nor torch.

pip install onnxruntime gymnasium ale-py opencv-python-headless
python examples/play_onnx.py MODEL.onnx [--episodes 3] [--seed 0]
"""

import argparse
import json
import os
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import

import gymnasium
import numpy as np
import onnxruntime
from gymnasium.wrappers import AtariPreprocessing, FlattenObservation, FrameStackObservation


def make_env(about: dict[str, Any]) -> gymnasium.Env:
    """The environment that the model's metadata describes."""
    if atari := about["atari"]:
        from ale_py import AtariEnv

        game = AtariEnv(
            atari["game"],
            frameskip=1,  # the wrapper skips
            repeat_action_probability=atari["repeat_action_probability"],
            max_num_frames_per_episode=atari["max_frames"],
            **about["env_args"],
        )
        frames: gymnasium.Env = AtariPreprocessing(
            game, atari["noop_max"], atari["frame_skip"], atari["screen_size"]
        )
        return FrameStackObservation(frames, atari["stack"])
    if about["env"] not in gymnasium.registry:
        raise SystemExit(f"{about['env']} is no Gymnasium id. Build it in make_env instead.")
    env = gymnasium.make(about["env"], **about["env_args"])
    if about.get("left_out") or any(name.startswith("observation/") for name in about):
        raise SystemExit("Its observations have several parts. Feed them in play instead.")
    env = FlattenObservation(env) if about["observation"]["flatten"] else env
    stack = about.get("frame_stack", 1)
    return FrameStackObservation(env, stack) if stack > 1 else env


def play(
    model: onnxruntime.InferenceSession, about: dict[str, Any], env: gymnasium.Env, seed: int
) -> float:
    """The score of one greedy episode."""
    shape, dtype = about["observation"]["shape"], about["observation"]["dtype"]
    observation, info = env.reset(seed=seed)
    score = 0.0
    for _ in range(about["eval_max_steps"]):
        inputs = {"observation": np.asarray(observation, dtype).reshape(1, *shape)}
        if "mask" in about:
            inputs["mask"] = np.asarray(info["action_mask"], np.uint8)[None]
        (actions,) = model.run(["action"], inputs)
        observation, reward, terminated, truncated, info = env.step(actions[0])
        score += float(reward)
        if terminated or truncated:
            break
    return score


def main() -> None:
    parser = argparse.ArgumentParser(description="Play from a file that `qfleet export` wrote.")
    parser.add_argument("model", metavar="MODEL.onnx")
    parser.add_argument("--episodes", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model = onnxruntime.InferenceSession(options.model)
    about = json.loads(model.get_modelmeta().custom_metadata_map["qfleet"])
    with make_env(about) as env:
        for episode in range(options.episodes):
            print(f"episode {episode + 1}: {play(model, about, env, options.seed + episode):g}")


if __name__ == "__main__":
    main()
