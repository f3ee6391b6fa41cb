"""Simulators that wait, that share state, or that allow only one of their kind."""

import threading

import numpy as np
import psutil
import pytest

import own_envs
import qfleet
from own_envs import STEPS, Licensed, OnAGlobal, Quiz, Remote
from probes import decode, plan_for
from qfleet_actors.actor import Actor
from qfleet_actors.envs.batch import EnvBatch
from qfleet_actors.envs.processes import EnvFailed
from qfleet_core.agent.network import QNetwork
from qfleet_core.roles import REAL_TIME, Directive
from qfleet_replay.protocol import Ack
from qfleet_replay.transport import LocalLinks, LocalPort
from qfleet_replay.writer import Writer

QUICK = {"steps": 800, "gamma": 0}
OWN_PROCESSES = {"env_processes": True, "envs_per_actor": 3}


def test_only_a_simulator_that_waits_gets_processes_and_more_instances():
    slow, quick = plan_for(Remote, env_args={"seconds": 0.05}).config, plan_for(Quiz).config
    assert (slow.env_processes, slow.envs_per_actor, slow.one_env) == (True, 40, False)
    assert not quick.env_processes


def test_one_that_cannot_be_sent_to_a_process_stays_in_the_actors():
    lock = threading.Lock()
    config = plan_for(lambda: lock and Remote()).config
    assert not (config.env_processes or config.one_env)


def test_each_has_its_own_process_without_torch_and_none_is_left():
    plan = plan_for(Remote, **OWN_PROCESSES)
    envs = EnvBatch(plan.config, plan.spec, range(3), np.random.default_rng(0))
    for request in (envs.reset, lambda i: envs.step(i, 0)):
        list(map(request, range(3)))
        results = [result for _, result in envs.results()]
    processes = {psutil.Process(int(result.info["pid"])) for result in results}
    assert len(processes) == 3
    assert not any(result.info["torch"] for result in results)
    envs.close()
    assert not any(process.is_running() for process in processes)


@pytest.mark.parametrize(("fault", "text"), [("raise", "own bug"), ("exit", "process died")])
def test_a_failure_in_such_a_process_reaches_its_role(fault, text):
    plan = plan_for(Remote, **OWN_PROCESSES)
    config = plan.config.replace(env_args={"fault": fault})
    envs = EnvBatch(config, plan.spec, range(1), np.random.default_rng(0))
    envs.reset(0)
    list(envs.results())
    envs.step(0, 0)
    with pytest.raises(EnvFailed, match=text):
        list(envs.results())
    envs.close()


def test_environments_that_answer_out_of_turn_send_each_step_once():
    plan = plan_for(
        own_envs.Counting, env_processes=True, envs_per_actor=5, n_step=3, segment_steps=4
    )
    port, sent, weights = LocalPort(), [], QNetwork(plan.config, plan.spec).weights(0)
    rng, writer = np.random.default_rng(0), Writer(LocalLinks())
    actor = Actor(plan.config, plan.spec, 0, lambda: weights, writer, rng, REAL_TIME)
    for turn in range(200):
        actor.direct(Directive(shards=(port,), finish=turn == 199))
        actor.step()
        while received := port.receive():
            sent.append(received[1].segment)
            port.send(received[0], Ack(received[1].ticket))
    steps = actor.report().counters["steps"]
    actor.close()
    before, after = np.concatenate([decode(segment, plan.spec) for segment in sent], axis=1)
    assert len(np.unique(before, axis=0)) == len(before) == steps > 200
    lengths = np.concatenate([segment.rows["steps"] for segment in sent])
    np.testing.assert_array_equal(after - before, np.outer(lengths, [0, 0, 1]))


@pytest.mark.parametrize("target", [own_envs.the_same_object, OnAGlobal])
def test_instances_that_share_their_state_are_kept_apart(train, target):
    policy = qfleet.load_policy(train(target, **QUICK))
    assert policy.config.env_processes
    assert policy.evaluate(3).mean == STEPS


def test_a_simulator_that_allows_one_instance_trains_and_evaluates(train, tmp_path):
    run = train(Licensed, env_args={"path": f"{tmp_path}/licence"}, eval_share=1, steps=600)
    assert run.settings()["one_env"]
    assert run.status()["eval_is_final"]
    assert qfleet.load_policy(run).evaluate(3).mean == run.status()["eval_score"] == STEPS
    with pytest.raises(qfleet.QfleetError, match="two environments can run at once"):
        plan_for(run.path / "config.yaml", actors=2)


def test_a_factory_that_takes_its_index_gets_one_of_its_own(train, tmp_path):
    settings = {"actors": 2, "envs_per_actor": 2, "eval_episodes": 3, "eval_share": 10}
    run = train(own_envs.own_port, env_args={"folder": str(tmp_path)}, steps=400, **settings)
    assert run.status()["eval_is_final"]
    assert {path.name for path in tmp_path.glob("[0-9]*")} == set("0123456")
