"""The figures of a run: their names, where each comes from, and which tools show it."""

from typing import NamedTuple


class Gauge(NamedTuple):
    """A figure that each role of one kind reports."""

    role: str
    name: str
    summed: bool = False  # or else their mean


class Metric(NamedTuple):
    title: str
    tensorboard: str | None = None  # its group there
    prometheus: bool = False
    gauge: Gauge | None = None
    total: bool = False  # the sum of the roles' counters, which goes on over a resume


METRICS = {
    "steps": Metric("Steps", prometheus=True, total=True),
    "episodes": Metric("Training episodes", "learning", total=True),
    "inserts": Metric("Transitions stored", total=True),
    "late_priorities": Metric("Priorities that came after an eviction", total=True),
    "bad_messages": Metric("Messages that shards dropped", total=True),
    "restarts": Metric("Restarts of the roles", "fleet", True, total=True),
    "updates": Metric("Updates", "learning", True),
    "samples": Metric("Transitions sampled"),
    "train_score": Metric("Training score", "score", True),
    "eval_score": Metric("Evaluation score", "score", True),
    "steps_per_second": Metric("Steps a second", "fleet", True),
    "updates_per_second": Metric("Updates a second", "fleet", True),
    "samples_per_insert": Metric("Samples an insert, after the warm-up", "replay", True),
    "loss": Metric("Loss", "learning", True, Gauge("learner", "loss")),
    "mean_max_q": Metric("Mean max Q", "learning", True, Gauge("learner", "mean_max_q")),
    "epsilon": Metric("Epsilon", "learning", False, Gauge("actor", "epsilon")),
    "weight_lag": Metric("Weight lag, in updates", "fleet", True, Gauge("actor", "weight_lag")),
    "unsent_steps": Metric("Steps that actors hold", gauge=Gauge("actor", "unsent", summed=True)),
    "replay_size": Metric(
        "Replay size", "replay", True, Gauge("shard", "replay_size", summed=True)
    ),
    "replay_bytes": Metric(
        "Replay bytes", "replay", True, Gauge("shard", "replay_bytes", summed=True)
    ),
    "actors": Metric("Actors", "fleet", True),
}
TOTALS = tuple(name for name, metric in METRICS.items() if metric.total)
