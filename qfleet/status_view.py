"""A run's status as text."""

from typing import Any

from qfleet.run import LIVE

_UNITS = {"actor": "steps", "shard": "samples", "learner": "updates", "evaluator": "steps"}
_MAX_ACTORS_LISTED = 12


def clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _rate(status: dict[str, Any], counter: str) -> str:
    rate = f" ({status[f'{counter}_per_second']:,.0f}/s)" if status["state"] in LIVE else ""
    return f"{status[counter]:,}{rate}"


def one_line(status: dict[str, Any]) -> str:
    return "  ".join(
        [
            clock(status["wall_seconds"]),
            f"steps {_rate(status, 'steps')}",
            f"updates {_rate(status, 'updates')}",
            f"score {figure(status['train_score'])}",
            f"eval {figure(status['eval_score'])}",
            f"max Q {figure(status['mean_max_q'])}",
        ]
    )


def summary(status: dict[str, Any]) -> list[str]:
    s = status
    rows = {
        s["state"]: f"{clock(s['wall_seconds'])}  {s['reason'] or ''}".rstrip(),
        "score": f"{figure(s['train_score'])} in training, {figure(s['eval_score'])} in evaluation",
        "steps": f"{_rate(s, 'steps')}, {s['episodes']:,} episodes, epsilon {figure(s['epsilon'])}",
        "updates": f"{_rate(s, 'updates')}, "
        f"loss {figure(s['loss'])}, mean max Q {figure(s['mean_max_q'])}",
        "replay": f"{s['replay_size']:,} transitions in {s['replay_bytes'] / 1e6:,.1f} MB, "
        f"{figure(s['samples_per_insert'])} samples an insert",
        "bottleneck": f"{s['bottleneck']}: {s['advice']}" if s["bottleneck"] else s["advice"],
    }
    if s["dashboard_url"] and s["state"] in LIVE:
        rows["dashboard"] = dashboard(s)
    return [f"{name:<11}{text}" for name, text in rows.items()]


def dashboard(status: dict[str, Any]) -> str:
    token = status.get("token_path")
    hint = f"its token is in {token}" if token else "it takes your Ray token"
    return f"{status['dashboard_url']} ({hint})"


def full(status: dict[str, Any]) -> list[str]:
    lines = [*summary(status), "", _row("role", "node", "pid", "restarts", "waiting", "rate")]
    actors = [role for role in status["roles"] if role["role"] == "actor"]
    others = [role for role in status["roles"] if role["role"] != "actor"]
    for role in (*others, *actors[:_MAX_ACTORS_LISTED]):
        rate = f"{role['rate']:,.0f} {_UNITS[role['role']]}/s"
        place = (role["node"] or "-", role["pid"] or "-")
        lines.append(_row(role["name"], *place, role["restarts"], f"{role['waiting']:.0%}", rate))
    if len(actors) > _MAX_ACTORS_LISTED:
        lines.append(f"and {len(actors) - _MAX_ACTORS_LISTED} more actors, which --json lists")
    if status["events"]:
        lines += ["", *(f"{clock(e['wall_seconds'])}  {e['message']}" for e in status["events"])]
    return lines


def _row(*cells: object) -> str:
    return "{:<11}{:<16.15}{:>8}{:>10}{:>9}  {}".format(*map(str, cells))


def evaluation(facts: dict[str, Any]) -> list[str]:
    scores = facts["scores"]
    protocol = f", {facts['protocol']} protocol" if facts["protocol"] else ""
    lines = [
        f"Mean score {figure(facts['mean'])} over {count(len(scores), 'episode')} "
        f"(standard deviation {figure(facts['std'])}, "
        f"from {figure(min(scores))} to {figure(max(scores))}).",
        f"Weights of update {facts['updates']:,}, epsilon {facts['epsilon']:g}{protocol}.",
    ]
    if facts["capped"]:
        lines.append(f"{facts['capped']} were cut off at the cap of {facts['max_steps']:,} steps.")
    return lines
