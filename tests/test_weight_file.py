"""Weights on their way from the learner to the actors of a node."""

import threading

import numpy as np

from qfleet.fleet.weight_file import Stamp, WeightFile, pack
from qfleet_core.roles import Weights


def write(file, weights, launch, number):
    parts = pack(weights)
    file.write(Stamp(launch, number, sum(map(len, parts))), parts)


def test_arrays_of_any_layout_come_back(tmp_path):
    block = np.random.default_rng(0).random((2, 3, 4, 5), np.float32)
    arrays = {
        "channels last": block.transpose(0, 3, 1, 2),
        "flags": np.array([True, False, True]),
        "strided": block[:, ::2, 1],
        "count": np.array(7),
        "empty": np.zeros((0, 3)),
    }
    writer, reader = WeightFile(tmp_path / "w"), WeightFile(tmp_path / "w")
    assert reader.newest() is None
    write(writer, Weights(3, arrays), 1, 1)
    weights = reader.newest()
    np.testing.assert_equal((weights.version, weights.arrays), (3, arrays))
    assert weights.arrays["channels last"].strides == arrays["channels last"].strides
    assert reader.newest() is weights


def test_a_restarted_learners_weights_win_over_the_old_ones(tmp_path):
    file = WeightFile(tmp_path / "w")
    for version, launch, number, newest in ((900, 1, 50, 900), (400, 6, 1, 400), (950, 1, 51, 400)):
        write(file, Weights(version, {}), launch, number)
        assert file.newest().version == newest


def test_a_reader_never_sees_a_mixture(tmp_path):
    def learn():
        file = WeightFile(tmp_path / "w")
        for n in range(1, 400):
            write(file, Weights(n, {str(i): np.full(20_000, n) for i in range(8)}), 1, n)

    learner, reader, seen = threading.Thread(target=learn), WeightFile(tmp_path / "w"), set()
    learner.start()
    while 399 not in seen:
        if (weights := reader.newest()) and weights.version not in seen:
            assert all((array == weights.version).all() for array in weights.arrays.values())
            seen.add(weights.version)
    learner.join()
