"""The Impala torso and its spectral norm."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

import qfleet
from probes import PixelCatch, plan_for
from qfleet.results.export import write_onnx
from qfleet_core.agent.impala import Impala, SpectralConv
from qfleet_core.errors import QfleetError
from test_cuda import Case, assert_equal_updates, gpu  # noqa: F401

SPECTRAL = {"network": "impala", "spectral_norm": True}


def test_at_double_width_it_is_the_papers_torso():
    torso, x = Impala((4, 84, 84), 2, spectral_norm=False), torch.randn(1, 4, 84, 84)
    convs = [layer for layer in torso.modules() if isinstance(layer, torch.nn.Conv2d)]
    assert [conv.out_channels for conv in convs] == [32] * 5 + [64] * 10
    paper = x
    for stage in (convs[:5], convs[5:10], convs[10:]):
        paper = functional.max_pool2d(stage[0](paper), 3, 2, 1)
        for first, second in (stage[1:3], stage[3:]):
            paper = paper + second(first(paper.relu()).relu())
    paper = functional.adaptive_max_pool2d(paper.relu(), 6)
    torch.testing.assert_close(torso(x), paper.permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("sides", "kept"), [((5, 5), (5, 5)), ((10, 10), (5, 5)), ((3, 64), (3, 4))]
)
def test_small_images_are_not_pooled_away(sides, kept):
    assert Impala((2, *sides), 1, False)(torch.zeros(1, 2, *sides)).shape == (1, *kept, 32)


def gain(conv):
    """The largest singular value of what it does to one 3 x 3 patch."""
    patches = torch.eye(9 * conv.in_channels).unflatten(1, (-1, 3, 3))
    return torch.linalg.matrix_norm(conv(patches)[:, :, 1, 1] - conv.bias, 2).item()


def test_only_passes_that_learn_bring_the_spectral_norm_back_to_one():
    torch.manual_seed(0)
    conv = SpectralConv(8)
    with torch.no_grad():
        assert gain(conv) == pytest.approx(1, abs=0.1)
        conv.weight += torch.randn(8, 1, 1, 1) * torch.randn(8, 3, 3)
        stale = [gain(conv) for _ in range(3)]
    assert stale[0] > 1.2
    assert [*stale, gain(conv.eval())] == pytest.approx([stale[0]] * 4)
    conv.train()
    assert [gain(conv) for _ in range(3)][-1] == pytest.approx(1, abs=1e-3)


def test_its_gradient_is_that_of_the_exact_norm():
    torch.manual_seed(0)
    conv, x = SpectralConv(4), torch.randn(2, 4, 5, 5)
    for _ in range(300):
        conv(x)
    sigma = torch.linalg.matrix_norm(conv.weight.flatten(1), 2)
    ours, exact, decoy = (
        torch.autograd.grad(y.square().sum(), conv.weight)[0]
        for y in (
            (conv(x) + conv(x)) / 2,  # a user's loss may make two passes before its backward one
            functional.conv2d(x, conv.weight / sigma, conv.bias, padding=1),
            functional.conv2d(x, conv.weight / sigma.detach(), conv.bias, padding=1),
        )
    )
    assert (ours - exact).norm() < 0.01 * (decoy - exact).norm()


@pytest.mark.parametrize("setting", [{"impala_width": 2}, {"spectral_norm": True}])
def test_its_settings_are_refused_for_other_torsos(setting):
    with pytest.raises(QfleetError, match="unless network is impala"):
        plan_for(PixelCatch, network="small", **setting)


def test_its_captured_bf16_updates_equal_eager_ones(gpu):  # noqa: F811
    settings = {"batch_size": 1, "hidden": (16,), "target": "polyak"}
    assert_equal_updates(Case(gpu, "image", draws=1, **SPECTRAL | settings))


def test_it_trains_resumes_and_exports(train, tmp_path):
    run = train(PixelCatch, steps=96, warmup=64, batch_size=8, samples_per_insert=1, **SPECTRAL)
    first = qfleet.load_policy(run)
    qfleet.resume(run, steps=192, progress=False)
    policy = qfleet.load_policy(run)
    assert policy.updates > first.updates > 0
    write_onnx(policy, tmp_path / "impala.onnx")
    images = np.random.default_rng(0).integers(256, size=(3, 1, 5, 5), dtype=np.uint8)
    model = onnxruntime.InferenceSession(tmp_path / "impala.onnx")
    (exported,) = model.run(["q_values"], {"observation": images})
    np.testing.assert_allclose(exported, policy.batch_q_values(images), atol=1e-5)
