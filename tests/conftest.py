import os

import pytest

from qfleet.fleet.ray_session import ONE_THREAD

os.environ.update(ONE_THREAD | {"ORT_DISABLE_TELEMETRY": "1"})


@pytest.fixture
def train(tmp_path):
    """Train quietly in this process, in a new folder each time."""
    import qfleet

    def train(target, /, **settings):
        out = tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}"
        usual = {"in_process": True, "progress": False, "seed": 0, "out": out, "device": "cpu"}
        quiet = {"learner_threads": 1} | ({} if "eval_every" in settings else {"eval_share": 0})
        return qfleet.train(target, **usual | quiet | settings)

    return train


def pytest_collection_modifyitems(items):
    """The long ones first, so that parallel workers end together."""
    long = ("test_autoscaling", "test_cluster", "test_on_ray", "test_supervision")
    items.sort(key=lambda item: item.path.stem not in long)
