"""A policy as one ONNX file, which says how to feed it."""

import contextlib
import copy
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from qfleet.policy import Policy
from qfleet.results.destination import require_destination
from qfleet_actors.envs import atari
from qfleet_actors.envs.catalog import find_game
from qfleet_core.agent.network import QNetwork
from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically

FORMAT = 1
OPSET = 18


class _Greedy(nn.Module):
    def __init__(self, network: QNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        q = self.network(observation)
        return q, q.argmax(1) + self.network.input.spec.first_action


def write_onnx(policy: Policy, path: Path) -> None:
    """`observation` [batch, *shape] -> `q_values` [batch, actions] and `action` [batch]."""
    require_destination(path, ".onnx")
    model = _convert(policy)
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this machine
    onnx.helper.set_model_props(model, {"qfleet": json.dumps(_describe(policy), default=repr)})
    write_atomically(path, model.SerializeToString())


def _convert(policy: Policy) -> onnx.ModelProto:
    # torch.export would take a batch of one for a constant.
    example = torch.zeros(2, *policy.spec.shape, dtype=getattr(torch, policy.spec.dtype))
    try:
        with _quiet():
            program = torch.onnx.export(
                _Greedy(copy.deepcopy(policy.network).cpu()).eval(),
                (example,),
                input_names=["observation"],
                output_names=["q_values", "action"],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise QfleetError(f"torch cannot export this network: {reason:.300}") from error
    assert program
    model = program.model_proto
    if not model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        raise QfleetError("torch cannot export this network: its code fixes the batch size.")
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs, warns and prints about its own insides."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _describe(policy: Policy) -> dict[str, Any]:
    spec = policy.spec
    settings = policy.settings  # `config` would refuse an environment that has no import path
    env = settings["env"] if isinstance(settings["env"], str) else None
    facts = {
        "format": FORMAT,
        "env": env,
        "env_args": settings["env_args"],
        "updates": policy.updates,
        "observation": {"shape": spec.shape, "dtype": spec.dtype, "flatten": spec.flattened},
        "actions": spec.actions,
        "first_action": spec.first_action,
        "eval_epsilon": settings["eval_epsilon"],
        "eval_max_steps": settings["eval_max_steps"],
        "atari": None,
    }
    if game := find_game(settings["env"]):
        facts["atari"] = {
            "game": game.rom,
            **{key: settings[key] for key in ("protocol", "frame_skip", "noop_max")},
            "repeat_action_probability": atari.STICKINESS[settings["protocol"]],
            "max_frames": atari.MAX_FRAMES,
            "screen_size": spec.shape[-1],
            "stack": spec.stack,
            "preprocessing": "grey, maximum of the last two frames, area resize, oldest first",
        }
    return facts
