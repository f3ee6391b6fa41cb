"""A run's records as TensorBoard events."""

import time
from pathlib import Path
from typing import Any

from qfleet_core.files import writing

_SCORES = {"train_score": "train", "eval_score": "eval"}
_GROUPS = {
    "learning": ("loss", "mean_max_q", "epsilon", "episodes", "updates"),
    "replay": ("replay_size", "replay_bytes", "samples_per_insert"),
    "fleet": ("steps_per_second", "updates_per_second", "weight_lag", "actors", "restarts"),
}


class EventFile:
    """A resumed run starts another file, since a kill may have cut the last one short."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.qfleet"

    def write(self, record: dict[str, Any]) -> None:
        # Not on import: the first record comes when the roles are already at work. And not
        # TensorBoard's own writer, whose thread would keep a full disk to itself.
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore

        with writing(self._path), self._path.open("ab") as file:
            events = [] if file.tell() else [Event(file_version="brain.Event:2")]
            for position, scalars in _points(record):
                values = [{"tag": k, "simple_value": v} for k, v in scalars if v is not None]
                events += [Event(step=position, summary={"value": values})] if values else []
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())


def _points(record: dict[str, Any]) -> list[tuple[int, list[tuple[str, float | None]]]]:
    def scores(group: str) -> list[tuple[str, float | None]]:
        return [(f"{group}/{name}", record.get(key)) for key, name in _SCORES.items()]

    others = [(f"{g}/{key}", record.get(key)) for g, keys in _GROUPS.items() for key in keys]
    return [
        (record["steps"], scores("score") + others),
        # TensorBoard's own time axes would count the pause before a resume.
        (round(record["wall_seconds"]), scores("score_by_seconds")),
    ]
