"""Runs the updates of a draw on a GPU, which then never waits for Python.

Threads decode a draw into pinned memory and a side stream copies it over, while the GPU replays a
captured graph of the update for the draw before.
"""

import gc
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from qfleet_core.agent.td import Batch
from qfleet_core.data.spec import Spec
from qfleet_core.roles import Weights
from qfleet_learner.engine import Engine, UpdateResult
from qfleet_learner.update import DQN
from qfleet_replay.draw import Draw

_SLOTS = 3  # one being decoded, one being copied and one being learned from
_MIN_BYTES_A_THREAD = 2**20


class _Slot:
    """Static buffers for one draw. Each tensor is [batches, batch_size, ...]."""

    def __init__(self, like: Batch, batches: int) -> None:
        self.device = Batch(*(t.new_empty((batches, *t.shape)) for t in like))
        self.host = Batch(
            *(torch.empty_like(t, device="cpu", pin_memory=True) for t in self.device)
        )
        self.losses = torch.empty(batches, pin_memory=True)
        self.priorities = torch.empty(self.host.weight.shape, pin_memory=True)
        self.learned = torch.cuda.Event(blocking=True)


class CudaEngine(Engine):
    def __init__(
        self, dqn: DQN, spec: Spec, updates: int, batches: int, threads: int, polls: bool
    ) -> None:
        """Unless it `polls`, nothing that it returns depends on how fast the GPU is."""
        super().__init__(dqn, spec, updates)
        self._polls = polls
        torch.backends.cudnn.benchmark = not torch.backends.cudnn.deterministic
        self._free = [_Slot(self._input, batches) for _ in range(_SLOTS)]
        self._busy: deque[tuple[_Slot, Draw]] = deque()
        self._copy_stream = torch.cuda.Stream()
        self._copy_stream.wait_stream(torch.cuda.current_stream())  # the slots reuse its memory
        self._pinned_weights = {
            name: torch.empty_like(tensor, device="cpu", pin_memory=True)
            for name, tensor in dqn.published().items()
        }
        self._copied = torch.cuda.Event()
        self._copied_at: int | None = None
        self._threads = threads
        self._decoders = ThreadPoolExecutor(threads)
        self._graph = self._capture() if dqn.capturable else None

    def _capture(self) -> torch.cuda.CUDAGraph:
        gc.collect()  # if an earlier engine's graph were freed during a capture, that would fail
        state = list(self._dqn.state().values())
        before = [tensor.clone() for tensor in state]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):  # libraries choose kernels and allocate on first use
                self._dqn.update(self._input)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self._output = self._dqn.update(self._input)
        torch._foreach_copy_(state, before)
        return graph

    def learn(self, draw: Draw, beta: float) -> list[UpdateResult]:
        results = []
        while self._busy and (not self._free or (self._polls and self._busy[0][0].learned.query())):
            results.append(self._retire())
        slot, batches = self._free.pop(), len(draw) // self._batch_size
        self._fill(slot.host, draw, beta)
        with torch.cuda.stream(self._copy_stream):
            for on_device, on_host in zip(slot.device, slot.host, strict=True):
                on_device[:batches].copy_(on_host[:batches], non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copy_stream)
        for i in range(batches):
            loss, priorities = self._update(Batch(*(tensor[i] for tensor in slot.device)))
            slot.losses[i].copy_(loss, non_blocking=True)
            slot.priorities[i].copy_(priorities, non_blocking=True)
            self._count_update()
        slot.learned.record()
        self._busy.append((slot, draw))
        return results

    def finish(self) -> list[UpdateResult]:
        return [self._retire() for _ in range(len(self._busy))]

    def weights_soon(self) -> Weights | None:
        if self._copied_at is None:
            for name, tensor in self._dqn.published().items():
                self._pinned_weights[name].copy_(tensor, non_blocking=True)
            self._copied.record()
            self._copied_at = self.updates
        if not self._polls:
            self._copied.synchronize()
        if not self._copied.query():
            return None
        version, self._copied_at = self._copied_at, None
        return Weights(version, {k: t.numpy().copy("K") for k, t in self._pinned_weights.items()})

    def _fill(self, host: Batch, draw: Draw, beta: float) -> None:
        s_tm1, s_t = (s.flatten(0, 1)[: len(draw)].numpy() for s in (host.s_tm1, host.s_t))
        share = max(-(-len(draw) // self._threads), _MIN_BYTES_A_THREAD // s_t[0].nbytes)
        jobs = [
            self._decoders.submit(
                draw.decode, self._spec, i, s_tm1[i : i + share], s_t[i : i + share]
            )
            for i in range(0, len(draw), share)
        ]
        small = (host.a_tm1, host.r_t, host.discount_t, host.weight)
        for tensor, column in zip(small, self._columns(draw, beta), strict=True):
            tensor.numpy()[: len(column)] = column
        for job in jobs:
            job.result()

    def _update(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if self._graph is None:
            return self._dqn.update(batch)
        for static, tensor in zip(self._input, batch, strict=True):
            static.copy_(tensor)
        self._graph.replay()
        return self._output

    def _retire(self) -> UpdateResult:
        slot, draw = self._busy.popleft()
        slot.learned.synchronize()
        self._free.append(slot)
        losses = slot.losses.numpy()[: len(draw) // self._batch_size].copy()
        return UpdateResult(draw, losses, slot.priorities.numpy().reshape(-1)[: len(draw)].copy())
