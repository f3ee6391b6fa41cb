"""The error that ends a run before numbers that are not finite reach a checkpoint."""

from qfleet_core.errors import QfleetError


def diverged(subject: str, updates: int) -> QfleetError:
    return QfleetError(
        f"{subject} NaN or infinite by update {updates:,}. "
        "Lower lr, set max_grad_norm or scale the rewards."
    )
