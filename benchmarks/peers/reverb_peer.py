"""Reverb's prioritised table, served over gRPC by a second process."""

import multiprocessing
from multiprocessing.connection import Connection

import numpy as np
import reverb
import tensorflow as tf
from meter import Figures, per_cpu_second, resident_bytes, run_task
from replay_work import ALPHA, BATCH, N_STEP, WINDOW, load_recording, new_priorities

TABLE = "transitions"
CHUNK = 8  # steps compressed together: longer chunks save memory but slow down every sample


def replay(recording: str, transitions: int, seconds: float) -> Figures:
    # A client bypasses gRPC if it finds the server in its own process.
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    server = context.Process(target=_serve, args=(transitions, sender), daemon=True)
    server.start()
    sender.close()  # so that `recv` fails if the server dies
    client = reverb.Client(f"localhost:{receiver.recv()}")

    frames, outcomes = load_recording(recording)
    empty = resident_bytes(server.pid)
    _fill(client, frames, outcomes, transitions)
    growth = resident_bytes(server.pid) - empty

    # The dataset decodes and batches in C++, where `Client.sample` loops in Python.
    dataset = reverb.TrajectoryDataset(
        client.server_address,
        TABLE,
        dtypes=(tf.uint8, tf.float32),
        shapes=(tf.TensorShape([WINDOW, *frames.shape[1:]]), tf.TensorShape(outcomes.shape[1:])),
        max_in_flight_samples_per_worker=2 * BATCH,  # as Reverb's documentation advises
        num_workers_per_iterator=1,
    )
    # Not `as_numpy_iterator`, which may copy each batch.
    batches = iter(dataset.batch(BATCH, drop_remainder=True))
    rng = np.random.default_rng(0)

    def work() -> int:
        keys = next(batches).info.key.numpy().tolist()
        client.mutate_priorities(TABLE, dict(zip(keys, new_priorities(rng).tolist(), strict=True)))
        return BATCH

    return {
        "samples_per_cpu_second": per_cpu_second(work, seconds),
        "bytes_per_transition": growth / transitions,
    }


def _serve(capacity: int, port: Connection) -> None:
    table = reverb.Table(
        TABLE,
        sampler=reverb.selectors.Prioritized(ALPHA),
        remover=reverb.selectors.Fifo(),
        max_size=capacity,
        rate_limiter=reverb.rate_limiters.MinSize(1),
    )
    server = reverb.Server([table])
    port.send(server.port)
    server.wait()


def _fill(client: reverb.Client, frames: np.ndarray, outcomes: np.ndarray, count: int) -> None:
    with client.trajectory_writer(num_keep_alive_refs=2 * CHUNK) as writer:
        for column in ("frame", "outcome"):
            writer.configure((column,), num_keep_alive_refs=2 * CHUNK, max_chunk_length=CHUNK)
        for step in range(count + WINDOW - 1):
            # Action, return and discount share a column, since each column has its own chunks.
            row = step % len(frames)
            writer.append({"frame": frames[row], "outcome": outcomes[row]})
            if step >= WINDOW - 1:
                history = writer.history
                item = (history["frame"][-WINDOW:], history["outcome"][-1 - N_STEP])
                writer.create_item(TABLE, priority=1.0, trajectory=item)
            if step % 1024 == 0:
                # A backlog in the server's buffers would be counted as stored bytes.
                writer.flush(block_until_num_items=2 * CHUNK)


if __name__ == "__main__":
    run_task(replay)
