"""A run's status as text."""

from typing import TYPE_CHECKING, Any

from qfleet.run import LIVE

if TYPE_CHECKING:
    from qfleet_core.settings.config import Config

_UNITS = {"actor": "steps", "shard": "samples", "learner": "updates", "evaluator": "steps"}
_MAX_ACTORS_LISTED = 12
_MAX_INFO_LISTED = 8


def clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _current(status: dict[str, Any]) -> bool:
    """Whether its rates are those of this moment."""
    return status["state"] in LIVE and not status.get("stale_seconds")


def _rate(status: dict[str, Any], counter: str) -> str:
    rate = f" ({status[f'{counter}_per_second']:,.0f}/s)" if _current(status) else ""
    return f"{status[counter]:,}{rate}"


def _older_weights(status: dict[str, Any]) -> str:
    if status["state"] in LIVE or status["eval_score"] is None or status["eval_is_final"]:
        return ""
    return f" (not of the final weights, but of those at step {status['eval_at_steps'] or 0:,})"


def _scores(status: dict[str, Any]) -> str:
    train, evaluated = (figure(status[key]) for key in ("train_score", "eval_score"))
    return f"{train} in training, {evaluated} in evaluation{_older_weights(status)}"


def _info(info: dict[str, float]) -> str:
    """The names are the environment's, and may hold anything."""
    return ", ".join(
        f"{name if name.isprintable() else ascii(name)} {figure(value)}"
        for name, value in info.items()
    )


def _bottleneck(status: dict[str, Any]) -> str:
    return (
        f"{status['bottleneck']}: {status['advice']}" if status["bottleneck"] else status["advice"]
    )


def _waiting(status: dict[str, Any]) -> str | None:
    if status["state"] not in LIVE or not (waiting := status.get("waiting_for")):
        return None
    so_far = clock(status["wall_seconds"] - waiting["since"])
    return f"for {waiting['what']}, since {clock(waiting['since'])} ({so_far} so far)"


def digest(status: dict[str, Any], config: Config) -> str:
    """The whole run in a few sentences."""
    s = status
    spent = [s[key] / limit for key in ("steps", "episodes") if (limit := getattr(config, key))]
    progress = f"{s['steps']:,} steps in {clock(s['wall_seconds'])}"
    progress += f", {min(1, max(spent)):.0%} of the budget" if spent else ""
    progress += f", with a limit of {clock(config.time)}" if config.time else ""
    progress += "" if config.until_score is None else f", until a score of {config.until_score:g}"
    if s["state"] not in LIVE:
        return f"Score {_scores(s)}. {progress}. The run has {s['state']}: {s['reason']}"
    speed = f"{s['steps_per_second']:,.0f} steps/s, {s['updates_per_second']:,.0f} updates/s"
    parts = [f"Score {_scores(s)}", speed, progress, f"Bottleneck: {_bottleneck(s)}"]
    parts += [f"Waiting {waiting}"] if (waiting := _waiting(s)) else []
    parts += [count(s["restarts"], "restart")] * bool(s["restarts"])
    return ". ".join(parts) + "."


def one_line(status: dict[str, Any]) -> str:
    return "  ".join(
        [
            clock(status["wall_seconds"]),
            f"steps {_rate(status, 'steps')}",
            f"updates {_rate(status, 'updates')}",
            f"score {figure(status['train_score'])}",
            f"eval {figure(status['eval_score'])}{_older_weights(status)}",
            f"max Q {figure(status['mean_max_q'])}",
        ]
    )


def summary(status: dict[str, Any]) -> list[str]:
    s = status
    rows = {
        s["state"]: f"{clock(s['wall_seconds'])}  {s['reason'] or ''}".rstrip(),
        "score": _scores(s),
        "steps": f"{_rate(s, 'steps')}, {s['episodes']:,} episodes, epsilon {figure(s['epsilon'])}",
        "updates": f"{_rate(s, 'updates')}, "
        f"loss {figure(s['loss'])}, mean max Q {figure(s['mean_max_q'])}",
        "replay": f"{s['replay_size']:,} transitions in {s['replay_bytes'] / 1e6:,.1f} MB, "
        f"{figure(s['samples_per_insert'])} samples an insert",
        "bottleneck": _bottleneck(s),
    }
    if info := s.get("eval_info") or s.get("train_info"):
        rows["info"] = _info(dict(list(info.items())[:_MAX_INFO_LISTED]))
        rows["info"] += " in evaluation" if s.get("eval_info") else " in training"
    if s.get("symptoms"):
        rows["warning"] = " ".join(s["symptoms"])
    if waiting := _waiting(s):
        rows["waiting"] = waiting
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
    actors.sort(key=lambda role: not role.get("stalled_seconds"))
    for role in (*others, *actors[:_MAX_ACTORS_LISTED]):
        rate = f"{role['rate']:,.0f} {_UNITS[role['role']]}/s"
        if status.get("stale_seconds"):
            rate += " (old)"
        elif role.get("stalled_seconds"):
            rate = f"no progress for {role['stalled_seconds']:.0f} s"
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
    if facts["info"]:
        lines.append(f"Means of info: {_info(facts['info'])}.")
    if facts["capped"]:
        lines.append(f"{facts['capped']} were cut off at the cap of {facts['max_steps']:,} steps.")
    return lines
