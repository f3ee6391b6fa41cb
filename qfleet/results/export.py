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
from qfleet_core.agent.packed import PackedInput
from qfleet_core.data.spec import Part, Spec
from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically

FORMAT = 1
OPSET = 18


class _Greedy(nn.Module):
    def __init__(self, network: QNetwork) -> None:
        super().__init__()
        self.network = network
        self.table: Tensor
        self.register_buffer("table", torch.from_numpy(network.spec.action_table()).long())

    def forward(self, parts: list[Tensor]) -> tuple[Tensor, Tensor]:
        layer = self.network.input
        x = layer.of_parts(parts) if isinstance(layer, PackedInput) else layer(parts[0])
        q = self.network.q_values(x)
        return q, self.table[q.argmax(1)]


def _inputs(spec: Spec) -> dict[str, Part]:
    """ONNX has no way to unpack bytes, so each part is an input."""
    parts = (part for part in spec.parts if part.kind != "mask")
    inputs = {"/".join(map(str, ("observation", *part.path))): part for part in parts}
    return inputs | ({"mask": Part("mask", (spec.actions,), "uint8")} if spec.mask else {})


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
    inputs = _inputs(policy.spec)
    example = [torch.ones(2, *p.shape, dtype=getattr(torch, p.dtype)) for p in inputs.values()]
    try:
        with _quiet():
            program = torch.onnx.export(
                _Greedy(copy.deepcopy(policy.network).cpu()).eval(),
                (example,),
                input_names=list(inputs),
                output_names=["q_values", "action"],
                dynamic_shapes=([{0: "batch"}] * len(inputs),),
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
        **{
            name: {"shape": part.shape, "dtype": part.dtype, "flatten": part.flattened}
            for name, part in _inputs(spec).items()
        },
        "frame_stack": spec.stack,
        "left_out": spec.left_out,
        "mask_from": spec.mask,
        "actions": spec.actions,
        "first_action": spec.first_action,
        "eval_epsilon": settings["eval_epsilon"],
        "eval_max_steps": settings["eval_max_steps"],
        "atari": None,
    }
    if spec.kind == "atari" and (game := find_game(settings["env"])):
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
