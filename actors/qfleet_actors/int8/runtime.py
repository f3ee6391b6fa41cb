"""Single operators of ONNX Runtime, as functions of NumPy arrays that run on one thread."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to its makers
import onnxruntime

Operator = Callable[..., np.ndarray]
BYTES, FLOATS = TensorProto.UINT8, TensorProto.FLOAT
CONTRIB = "com.microsoft"


def operator(kind: str, *operands: Any, gives: int = BYTES, **attributes: Any) -> Operator:
    """The operands BYTES and FLOATS become its arguments. NumPy values are constants."""
    named = {f"x{i}": operand for i, operand in enumerate(operands)}
    arguments = [name for name, operand in named.items() if isinstance(operand, int)]
    graph = helper.make_graph(
        [helper.make_node(kind, list(named), ["y"], **attributes)],
        kind,
        [helper.make_tensor_value_info(name, named.pop(name), None) for name in arguments],
        [helper.make_tensor_value_info("y", gives, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in named.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # An arena for each operator would hold more memory, and none of it in the cache.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda *arrays: session.run(["y"], dict(zip(arguments, arrays, strict=True)))[0]
