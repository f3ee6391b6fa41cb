"""The fake GPU must object to what a real one would, or the tests on it prove little."""

import pytest
import torch

from fake_gpu import NotCapturable, Race, fake_gpu


@pytest.fixture(autouse=True)
def _on_the_fake_gpu():
    with fake_gpu():
        yield


def test_a_graph_runs_only_in_its_replays_and_with_python_values_frozen():
    total, step, graph = torch.zeros(()), 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * total.add_(step)
    assert total == 0
    assert doubled.isnan()
    step = 100
    graph.replay()
    graph.replay()
    assert (total, doubled) == (4, 8)


NEEDS_THE_HOST = {
    "item": lambda x: x.sum().item(),
    "branch": lambda x: 1 if x.any() else 0,
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "cpu": lambda x: x.cpu(),
    "numpy": lambda x: x.numpy(),
    "constant": lambda x: torch.tensor([1.0], device=x.device),
    "upload": lambda x: x.to(x.device),
    "no_device": lambda x: x + torch.rand(3),
    "event": lambda x: torch.cuda.Event().synchronize(),
}


@pytest.mark.parametrize("work", NEEDS_THE_HOST.values(), ids=NEEDS_THE_HOST)
def test_a_capture_refuses_what_needs_the_host(work):
    x = torch.ones(3)
    work(x)
    with pytest.raises(NotCapturable), torch.cuda.graph(torch.cuda.CUDAGraph()):
        work(x)


def test_a_stream_must_wait_for_the_one_that_wrote():
    x, side = torch.ones(3), torch.cuda.Stream()
    with pytest.raises(Race), torch.cuda.stream(side):
        x.sum()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.sum()
    with pytest.raises(Race):
        x.zero_()  # while the other may still read


def test_the_host_must_wait_for_a_copy_to_pinned_memory():
    pinned, copied = torch.empty(3, pin_memory=True), torch.cuda.Event()
    pinned.copy_(torch.ones(3), non_blocking=True)
    copied.record()
    with pytest.raises(Race):
        pinned.numpy()
    copied.synchronize()
    assert pinned.numpy().tolist() == [1, 1, 1]


def test_fused_adam_refuses_mixed_layouts():
    weight, gradient, mean, square = torch.ones(4, 2, 3)
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.9, "eps": 1.0, "weight_decay": 0.0}
    tensors = [weight], [gradient.T.contiguous().T], [mean], [square], [], [torch.ones(())]
    with pytest.raises(AssertionError, match="one layout"):
        torch._fused_adam_(*tensors, **settings, amsgrad=False, maximize=False)
