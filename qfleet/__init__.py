"""Distributed deep Q-learning: Ray actors, sharded replay and one learner."""

import importlib
from typing import TYPE_CHECKING, Any

from qfleet_core.errors import QfleetError, require_supported_system

if TYPE_CHECKING:
    from qfleet.api import resume, train
    from qfleet.policy import Policy, load_policy
    from qfleet.run import Run
    from qfleet.sweeps.api import sweep
    from qfleet_core.agent import td
    from qfleet_core.agent.heads import Head
    from qfleet_core.agent.target_rules import TargetRule
    from qfleet_core.settings.config import Config

__all__ = [
    "Config",
    "Head",
    "Policy",
    "QfleetError",
    "Run",
    "TargetRule",
    "load_policy",
    "resume",
    "sweep",
    "td",
    "train",
]

# Imported on first use, so that `qfleet status` does not wait for torch or Ray.
_HOMES = {
    "Config": "qfleet_core.settings.config",
    "Head": "qfleet_core.agent.heads",
    "TargetRule": "qfleet_core.agent.target_rules",
    "Policy": "qfleet.policy",
    "Run": "qfleet.run",
    "load_policy": "qfleet.policy",
    "resume": "qfleet.api",
    "sweep": "qfleet.sweeps.api",
    "train": "qfleet.api",
}


def __getattr__(name: str) -> Any:
    if name == "td":
        return importlib.import_module("qfleet_core.agent.td")
    if name in _HOMES:
        require_supported_system()
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'qfleet' has no attribute {name!r}")
