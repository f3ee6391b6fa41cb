"""The kernels that skip zeros, against torch's dense layers."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import qfleet
from probes import PixelCatch, decode, plan_for, segment_of_play
from qfleet_core.agent.layers import SparseLinear
from qfleet_core.agent.network import QNetwork
from qfleet_core.agent.torsos import TORSOS
from qfleet_core.kernels.pooled_convolution import pooled_convolution
from qfleet_core.kernels.scatter import scatter
from qfleet_core.kernels.sparse_layout import convolution_layout


def mostly_zero(shape, density):
    return (torch.randn(shape) * (torch.rand(shape) < density)).requires_grad_()


def assert_same(ours, dense, x, weights):
    """Equal results, and equal gradients wherever the input is not 0."""
    torch.testing.assert_close(ours, dense, atol=1e-4, rtol=1e-4)
    upstream = torch.randn_like(dense)
    (d_x, d_weights), wanted = (
        torch.autograd.grad(out, (x, weights), upstream) for out in (ours, dense)
    )
    torch.testing.assert_close(d_x, wanted[0] * (x != 0), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(d_weights, wanted[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "rectify"),
    [((4, 4), (2, 2), (0, 0), False), ((3, 3), (2, 1), (0, 1), True)],
)
def test_a_convolution_equals_torchs(kernel, stride, padding, rectify):
    torch.manual_seed(0)
    conv = nn.Conv2d(3, 20, kernel, stride, padding, bias=False)
    for density in (0, 0.05, 0.5, 1):
        shape = (*torch.randint(4, 20, (2,)).tolist(), 3)
        x, layout = mostly_zero((5, *shape), density), convolution_layout(shape, conv, rectify)
        ours = scatter(x.flatten(1), conv.weight.permute(2, 3, 1, 0), layout)
        dense = conv((x.relu() if rectify else x).permute(0, 3, 1, 2))
        assert_same(ours, dense.permute(0, 2, 3, 1).flatten(1), x, conv.weight)


@pytest.mark.parametrize(("channels", "width", "padding"), [(3, 16, 0), (32, 64, 1)])
def test_a_pooled_convolution_equals_torchs(channels, width, padding):
    torch.manual_seed(0)
    conv = nn.Conv2d(channels, width, 3, padding=padding, bias=False)
    for density, sides in ((0, (4, 4)), (0.05, (13, 8)), (0.5, (6, 11)), (1, (9, 9))):
        x = mostly_zero((5, channels, *sides), density)
        dense = nn.functional.max_pool2d(conv(x), 2).relu()
        ours = pooled_convolution(x * (x != 0), conv.weight, padding)
        assert_same(ours, dense, x, conv.weight)
    with pytest.raises(ValueError, match="does not fit"):
        pooled_convolution(x[:, 1:], conv.weight, padding)


@pytest.mark.parametrize(
    ("shape", "features"), [((4, 42, 42), (5, 5)), ((4, 12, 30), (5, 14)), ((65, 10, 10), (4, 4))]
)
def test_the_pooled_torso_fits_any_image(shape, features):
    assert TORSOS["sparse_pool"].build(shape)(torch.rand(2, *shape)).shape == (2, *features, 64)


def test_a_dense_layer_equals_torchs():
    torch.manual_seed(0)
    layer, x = SparseLinear(1001, 192), mostly_zero((70, 1001), 0.3)
    assert_same(layer(x), nn.functional.linear(x, layer.weight, layer.bias), x, layer.weight)
    with torch.no_grad():
        x[2, 5] = x[3, 1000] = np.nan
    assert layer(x).isnan().all(1).nonzero().tolist() == [[2], [3]]
    with pytest.raises(ValueError, match="does not fit"):
        layer(x[:, 1:])


@pytest.mark.parametrize("torso", ["sparse", "sparse_pool"])
def test_the_whole_network_equals_its_dense_form_on_real_frames(torso):
    torch.manual_seed(0)
    plan = plan_for("seaquest", preset="fast", network=torso)
    frames = torch.from_numpy(decode(segment_of_play(plan, 200), plan.spec)[0, ::8].copy())
    network = QNetwork(plan.config, plan.spec)
    network.input.fit(frames)
    x = network.input(frames)
    assert 0 < x.count_nonzero() < 0.1 * x.numel()

    def results(x):
        q = network.outputs(x)
        return [q, *torch.autograd.grad(q.square().sum(), list(network.parameters()))]

    sparse = results(x)
    network.double()  # which only torch's own layers take
    for ours, dense in zip(sparse, results(x.double()), strict=True):
        assert (ours - dense).norm() < 1e-4 * dense.norm()


@pytest.mark.parametrize("settings", [{}, {"double": True}, {"noise": 0.5}])
def test_a_second_thread_changes_no_weight(train, settings):
    small = {"steps": 400, "warmup": 100, "batch_size": 16, "hidden": 64, "target_every": 3}
    runs = [
        train(PixelCatch, preset="fast", learner_threads=threads, **small | settings)
        for threads in (1, 2)
    ]
    one, two = (qfleet.load_policy(run) for run in runs)
    assert one.updates > 50
    torch.testing.assert_close(one.network.state_dict(), two.network.state_dict(), atol=0, rtol=0)


CHECK_WIDTHS = """
import sys, torch
from qfleet_core.agent.layers import SparseLinear
for width in map(int, sys.argv[1:]):
    layer, x = SparseLinear(64, width), torch.randn(3, 64)
    torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias, atol=1e-4, rtol=0)
"""


def test_kernels_that_different_processes_compiled_stay_apart(tmp_path):
    for widths in (["64"], ["128"], ["64", "128"]):
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", CHECK_WIDTHS, *widths], env=variables, check=True)
    assert len(list(tmp_path.rglob("sparse_product*.nbi"))) == 2  # so writers never share an index
