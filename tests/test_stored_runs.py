"""Run folders that earlier releases wrote. Each has Q-values from then, in NAME.npz."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import qfleet

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
STORED = (
    *("cartpole", "pong"),  # by 0.1.0
    *("fast", "rainbow", "rainbow-atari", "quantile", "own-loss"),  # by 0.2.0, as are these
    *("taxi", "table", "dict-with-picture"),
    *("masked", "packed", "btr", "pooled", "averaged"),  # by the releases after it
)


def known_q_values(name):
    """Pairs of an observation, as its environment gives it, and its Q-values."""
    arrays = dict(np.load(FIXTURES / f"{name}.npz"))
    q_values = arrays.pop("q_values")
    if q_values.ndim == 1:
        return [(arrays["observation"], q_values)]
    if "observation" in arrays:
        return list(zip(arrays["observation"], q_values, strict=True))
    entries = {key.removeprefix("observation."): array for key, array in arrays.items()}
    return [({key: a[i] for key, a in entries.items()}, q) for i, q in enumerate(q_values)]


@pytest.mark.parametrize("name", STORED)
def test_a_stored_run_opens_acts_and_resumes(tmp_path, name):
    run = qfleet.Run(shutil.copytree(FIXTURES / name, tmp_path / name))
    status, settings, policy = run.status(), run.settings(), qfleet.load_policy(run)
    for observation, q_values in known_q_values(name):
        np.testing.assert_allclose(policy.q_values(observation), q_values, atol=1e-4)
        assert policy.act(observation) == q_values.argmax()
    assert qfleet.load_policy(run, checkpoint="best").updates > 0
    assert run.metrics()[-1]["steps"] == status["steps"]

    after = qfleet.resume(run, steps=status["steps"] + 64, progress=False).status()
    assert after["replay_size"] == status["replay_size"] + 64
    assert after["updates"] > status["updates"]
    assert not after["events"]
    assert run.spec() == policy.spec
    # It learns on as it began, and not as its preset does today.
    assert run.settings().items() >= (settings | {"steps": after["steps"]}).items()
    for key in ("shift_share", "average_updates", "life_loss_penalty"):
        assert (run.settings().get(key) or 0) == (settings.get(key) or 0)
