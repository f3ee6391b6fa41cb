"""A plan in words."""

import math

from qfleet.planning import footprint, gpu_pace, hardware, rules, sizing
from qfleet.planning.plan import Plan
from qfleet.status_view import count
from qfleet_actors.envs.actions import PLACES
from qfleet_actors.envs.observations import name_of
from qfleet_actors.eval_schedule import eval_envs
from qfleet_core.settings import config_file

# Resident memory before any replay, measured with the Nature network and the CPU build of torch.
_PROCESS_BYTES = {"with torch": 0.45e9, "shard": 0.2e9, "ray": 0.75e9, "env": 0.02e9}


def headline(plan: Plan) -> str:
    config, stored = plan.config, plan.stored
    budget = {
        "steps": f"{config.steps or 0:,} steps",
        "episodes": f"{config.episodes or 0:,} episodes",
        "time": f"{config.time or 0:g} seconds",
        "until_score": f"a score of {config.until_score or 0:g}",
    }
    until = " or ".join(budget[key] for key in rules.BUDGET if getattr(config, key) is not None)
    envs = count(config.envs_per_actor, "environment")
    most = sizing.auto_limit(config, plan.spec, plan.hardware) if config.actors == "auto" else 0
    growing = " (more as needed)" if plan.hardware.autoscaling else f" (up to {most})"
    lines = notes(plan)
    if config.device == "cuda" and (need := _actors_for_a_gpu(plan)):
        lines.append(f"By a rough estimate, it takes {need}.")
    return (
        f"Training {stored['env']} with the {config.preset} preset and seed {config.seed}, "
        f"until {until or 'it is stopped'}.\n"
        f"{count(plan.actors, 'actor')}{growing * (most > plan.actors)} with {envs} each, "
        f"{count(config.shards, 'shard')} and a learner on {config.device}, "
        f"{'in this process' if config.in_process else 'on Ray'}."
    ) + "".join(f"\n{note}" for note in lines)


def _actors_for_a_gpu(plan: Plan, figures: bool = False) -> str | None:
    pace, ratio = gpu_pace.estimate(plan.config, plan.spec), plan.config.samples_per_insert
    if not pace or ratio == "off":  # with no ratio, the learner never waits for actors
        return None
    need = f"about {count(pace.actors(ratio), 'actor')} to keep an H100 GPU busy"
    basis = (
        f", if it learns from {pace.samples:,.0f} samples a second and an actor makes "
        f"{pace.steps:,.0f} steps; these are estimates, not measured here"
    )
    return need + basis * figures


def warnings(plan: Plan) -> list[str]:
    problem = plan.hardware.gpu_problem
    return [f"The learner runs on the CPU, because {problem}."] if problem else []


def notes(plan: Plan) -> list[str]:
    """What was made of the environment."""
    config, spec = plan.config, plan.spec
    lines = [f"{name_of(path)} is text, and is left out." for path in spec.left_out]
    if spec.mask:
        lines.append(f"Actions obey the mask in {PLACES[spec.mask]}.")
    if config.one_env:
        lines.append("Only one environment runs at a time, so evaluation comes at the end.")
    elif config.env_processes:
        lines.append("Each environment has a process of its own.")
    return lines


def dry_run(plan: Plan) -> str:
    config, spec = plan.config, plan.spec
    each = footprint.bytes_per_transition(config, spec)
    replay = each * config.capacity
    threads = hardware.learner_threads(config, spec, plan.hardware.cores)
    evaluators = int(config.eval_share > 0)
    processes = _PROCESS_BYTES["with torch"]
    if not config.in_process:
        processes *= plan.actors + 1 + evaluators
        processes += config.shards * _PROCESS_BYTES["shard"] + _PROCESS_BYTES["ray"]
    envs = plan.actors * config.envs_per_actor + evaluators * len(eval_envs(config))
    processes += config.env_processes * envs * _PROCESS_BYTES["env"]
    weights = _weight_bytes(plan)
    copies = 4 + bool(config.average_updates)  # online, target and two moments
    checkpoints = weights * (copies * config.keep_checkpoints + 2)
    # A sample carries its frames from their key frame on: on average half a key interval more.
    frames = spec.stack + config.n_step + (8 if spec.frame_bytes > 64 else 0)
    memory = _size(plan.hardware.memory) if plan.hardware.memory else "a node yet to come"
    to_come = " and what the autoscaler brings" * plan.hardware.autoscaling
    rows = {
        "roles": f"1 learner, {count(config.shards, 'shard')}, {count(plan.actors, 'actor')}, "
        f"{count(evaluators, 'evaluator')}",
        "cores": f"{plan.actors} for actors and {threads} for the learner, of "
        f"{plan.hardware.cores}{to_come}; shards and evaluation take what is left",
        "memory": f"{_size(replay)} of replay ({each:,.0f} bytes a transition in random play) and "
        f"about {_size(processes)} for processes, of {memory}",
        "disk": f"{_size(replay * config.save_replay * 17 / 16)} of replay and about "
        f"{_size(checkpoints)} of checkpoints",
        "bandwidth": f"{_size(1000 * each)} into the replay for 1,000 steps, about "
        f"{_size(1000 * each * frames)} out for 1,000 samples, {_size(weights)} to each node for "
        "a broadcast",
    }
    if need := _actors_for_a_gpu(plan, figures=True):
        rows["gpu"] = need
    table = "\n".join(f"{name:<11}{text}" for name, text in rows.items())
    opening = "\n".join([headline(plan), *warnings(plan)])
    return f"{opening}\n\n{table}\n\n{config_file.dump(plan.stored)}"


def _weight_bytes(plan: Plan) -> int:
    from qfleet_core.agent.network import QNetwork

    return sum(t.nbytes for t in QNetwork(plan.config, plan.spec).state_dict().values())


def _size(size: float) -> str:
    power = min(4, int(math.log10(max(1, size)) // 3))
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
