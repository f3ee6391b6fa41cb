"""Whether a role that was lost gets another life, and what users are told about it."""

from collections.abc import Sequence

from qfleet.coordination.role_state import RoleState
from qfleet.fleet.base import Lost, Restart
from qfleet_core.errors import QfleetError

_MAX_FAILURES = {"raised": 3, "hung": 3, "died": 10}  # in a row
_SETTLED_SECONDS = {"raised": 60.0, "hung": 60.0, "died": 5.0}  # of work start the count anew


def count_failure(role: RoleState, lost: Lost, peers: Sequence[RoleState], under_way: bool) -> None:
    """Raise if another life is hopeless. `under_way` says that this kind has ever done its work."""
    settled = _SETTLED_SECONDS[lost.how]
    role.failures = 1 if role.age > settled else role.failures + 1
    # One bad simulator or node must not end a run whose other actors are well.
    dispensable = role.kind == "actor" and any(
        peer.age > settled and not peer.stuck for peer in peers if peer is not role
    )
    broken = lost.how == "raised" and not under_way
    if broken or (role.failures >= _MAX_FAILURES[lost.how] and not dispensable):
        times = f" {role.failures} times in a row" * (role.failures > 1)
        raise QfleetError(f"{role.name} failed{times}:\n{lost.cause}")


def describe_restart(role: RoleState, lost: Lost, cost: str) -> Restart:
    cause, details = lost.cause, ""
    if lost.how == "raised":
        # The line after the last frame names the exception.
        error = lost.cause.rpartition("\n  ")[2].splitlines()[1:] or [lost.cause]
        cause, details = f"it raised {error[0]}", f"\n{lost.cause}"
    summary = f"Restarting {role.name} (restart {role.restarts}): {cause.rstrip('.')}. {cost}"
    return Restart(role.restarts, cause, summary.strip() + details)
