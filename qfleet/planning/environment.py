"""What a plan takes from a trial of the environment."""

import contextlib
import dataclasses
import math
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from qfleet.planning import presets, rules
from qfleet.run import Run
from qfleet_actors.envs import trial
from qfleet_actors.envs.layout import Pictures
from qfleet_actors.envs.trial import Trial
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.settings.config import Config

_STEPS_A_SECOND = 2000  # that an actor's waiting simulators should give together
_ENVS = (8, 40)
_NOTICE_SECONDS = 15.0


def try_out(config: Config, stored: Spec | None) -> Trial:
    with _users_code():
        if stored:
            trial.require_unchanged(config, stored)
            return Trial(stored)
        decided = config.one_env or "env_processes" in config.given()
        found = trial.try_out(config, _pictures(config), with_twin=not decided)
        if config.from_run:  # its weights know one reading of the observations
            found = dataclasses.replace(found, spec=Run(config.from_run).spec())
            trial.require_unchanged(config, found.spec)
        return found


def settings_for(found: Trial, asked: Config) -> dict[str, Any]:
    """How to run the environment, where the user has left that open."""
    if asked.given().get("one_env", found.one_env):
        return {"one_env": True, "env_processes": True}
    if not asked.given().get("env_processes", found.needs_processes):
        return {}
    envs = min(max(math.ceil(found.wait * _STEPS_A_SECOND), _ENVS[0]), _ENVS[1])
    return {"env_processes": True, "envs_per_actor": envs}


def _pictures(config: Config) -> Pictures:
    network = config.given().get("network")
    if rules.is_own(network):
        return "whole"
    if network is None and config.preset:
        network = presets.PRESETS[config.preset].get("network")
    return "auto" if network in (None, "mlp") and not config.shift_share else "anywhere"


@contextlib.contextmanager
def _users_code() -> Iterator[None]:
    notice = "qfleet: Waiting for the environment to start and make its first steps."
    timer = threading.Timer(_NOTICE_SECONDS, print, [notice], {"file": sys.stderr})
    timer.start()
    try:
        yield
    except QfleetError:
        raise
    except Exception as error:
        raise QfleetError(f"The environment failed:\n{traceback.format_exc().rstrip()}") from error
    finally:
        timer.cancel()
