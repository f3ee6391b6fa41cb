"""How many actors and shards suit the hardware."""

import math

from qfleet.planning import gpu_pace
from qfleet.planning.hardware import Hardware, learner_threads
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.settings.config import MAX_ACTORS, Config

_SAMPLES_A_SHARD = 60_000  # a second
_FIRST_ACTORS = 8  # for images on a GPU
_LONG_WARMUP_SECONDS = 30


def shards(config: Config, spec: Spec, device: str, hardware: Hardware) -> int:
    """One shard cannot serve as many samples as a GPU takes in large batches."""
    if device != "cuda" or config.in_process or config.batch_size < 256:
        return 1
    pace = gpu_pace.estimate(config, spec)
    wanted = min(4, math.ceil(pace.samples / _SAMPLES_A_SHARD)) if pace else 4
    return wanted if hardware.autoscaling else min(wanted, max(1, hardware.cores // 4))


def first_actors(config: Config, spec: Spec, hardware: Hardware) -> int:
    wanted = 1 if config.actors == "auto" else config.actors
    if hardware.cluster and not hardware.autoscaling and wanted > hardware.cores:
        raise QfleetError(
            f"{wanted} actors need {wanted} CPUs, and the cluster has at most {hardware.cores}."
        )
    if config.actors != "auto":
        return wanted
    if config.samples_per_insert == "off":  # no one ever waits, so there is nothing to steer by
        return spare_cores(config, spec, hardware)
    if not spec.has_images or config.device == "cpu":
        return 1
    pace, wanted = gpu_pace.estimate(config, spec), _FIRST_ACTORS
    # The fleet grows only after the warm-up, so for a long one it starts at its full size.
    if pace and config.warmup > wanted * pace.steps * _LONG_WARMUP_SECONDS:
        wanted = max(wanted, pace.actors(config.samples_per_insert))
    return min(wanted, auto_limit(config, spec, hardware))


def actor_limit(config: Config, hardware: Hardware) -> int:
    """The most that `scale` accepts."""
    if config.replay == "off" or config.one_env:
        return 1
    fixed = hardware.cluster and not hardware.autoscaling
    return min(MAX_ACTORS, hardware.cores) if fixed else MAX_ACTORS


def auto_limit(config: Config, spec: Spec, hardware: Hardware) -> int:
    """The most that `auto` grows to."""
    if hardware.autoscaling:
        return actor_limit(config, hardware)
    return spare_cores(config, spec, hardware)


def spare_cores(config: Config, spec: Spec, hardware: Hardware) -> int:
    if config.in_process or config.replay == "off":
        return 1
    # A GPU learner's threads only decode, and are idle most of the time.
    threads = min(
        learner_threads(config, spec, hardware.cores), 3 if config.device == "cuda" else 8
    )
    return min(MAX_ACTORS, max(1, hardware.cores - threads))
