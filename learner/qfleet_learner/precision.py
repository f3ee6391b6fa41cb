"""The learner's arithmetic."""

from contextlib import AbstractContextManager, nullcontext

import torch

from qfleet_core.agent.torsos import torso_of
from qfleet_core.data.spec import Spec
from qfleet_core.settings.config import Config


def arithmetic(config: Config, spec: Spec, device: torch.device) -> AbstractContextManager:
    if _uses_bf16(config, spec):
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
    return nullcontext()


def _uses_bf16(config: Config, spec: Spec) -> bool:
    if config.precision != "auto":
        return config.precision == "bf16"
    if not spec.has_images:
        return False  # too small to gain, and features would lose digits
    if config.device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torso_of(config).bf16_on_cpu and torch.cpu._is_avx512_bf16_supported()
