"""The fastest way for an actor to run its network."""

from qfleet_actors.inference import CapturedInference, Inference
from qfleet_core.agent.network import QNetwork
from qfleet_core.agent.torsos import torso_of
from qfleet_core.data.spec import Spec
from qfleet_core.settings.config import Config


def actor_inference(config: Config, spec: Spec) -> Inference:
    network = QNetwork(config, spec)
    if network.capturable and network.input.overhead_bound:
        return CapturedInference(network, config.envs_per_actor)
    may_quantize = config.actor_precision == "auto" and network.input.reads_bytes
    if may_quantize and torso_of(config).worth_quantizing(spec.input_shape):
        from qfleet_actors.quantized import QuantizedInference  # ONNX Runtime is slow to import

        return QuantizedInference(network)
    return Inference(network)
