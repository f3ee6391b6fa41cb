"""A process that trains one run after another, so that torch and Ray are loaded only once."""

import contextlib
import gc
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

from qfleet_core.errors import QfleetError

ERROR_LOG = "error.log"
_GRACE_SECONDS = 10.0


def serve(connection: Connection) -> None:
    """Answers each job with None, or with why it failed."""
    sys.path[:] = connection.recv()
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    from qfleet.fleet import ray_session  # slow, so not before it listens

    slot, address = pickle.loads(inbox.get())
    with contextlib.ExitStack() as stack:
        while message := inbox.get():
            job = None
            try:
                job = pickle.loads(message)
                if job.settings["in_process"]:
                    _load_libraries()
                else:  # only the first call joins
                    stack.enter_context(ray_session.joined(address))
                job.carry_out(slot)
                failure = None
            except Exception as error:
                failure = describe(error)
                with contextlib.suppress(OSError):
                    if job:
                        (job.run.path / ERROR_LOG).write_text(traceback.format_exc())
            with contextlib.suppress(OSError):  # the sweep is gone
                connection.send(failure)
            gc.collect()  # the replay, before the next one fills


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, QfleetError) else f"{type(error).__name__}: {error}"


def _load_libraries() -> None:
    """Before the run's clock starts, or a worker's first run would get less of its time budget."""
    import qfleet_learner.learner  # noqa: F401
    from qfleet_core.data.transitions import load_kernels

    load_kernels()


def _listen(connection: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    """The connection closes however the sweep ends, and a run must not outlive it."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(connection.recv_bytes())
    inbox.put(b"")
    os.kill(os.getpid(), signal.SIGTERM)  # a run takes that as a request for a checkpoint
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
