"""The fastest way for an actor to run its network."""

from qfleet_actors.inference import CapturedInference, Inference
from qfleet_actors.int8.trace import multiplications
from qfleet_core.agent.network import QNetwork
from qfleet_core.agent.torsos import torso_of
from qfleet_core.data.spec import Spec
from qfleet_core.settings.config import Config

# For each observation. A smaller network gains more from fresh weights than from 8 bits.
_MULTIPLICATIONS_WORTH_8_BITS = 2_500_000


def actor_inference(config: Config, spec: Spec) -> Inference:
    network = QNetwork(config, spec)
    may_quantize = config.actor_precision == "auto" and torso_of(config).quantizable
    if may_quantize and multiplications(network) >= _MULTIPLICATIONS_WORTH_8_BITS:
        from qfleet_actors.quantized import QuantizedInference  # ONNX Runtime is slow to import

        return QuantizedInference(network, config.envs_per_actor, config.gamma)
    if network.capturable and network.input.overhead_bound:
        return CapturedInference(network, config.envs_per_actor)
    return Inference(network)
