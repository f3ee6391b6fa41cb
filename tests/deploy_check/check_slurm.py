"""deploy/slurm.sbatch under a real SLURM."""

import secrets

import pytest
from machines import CHECKOUT, SMALL_RUN, machines, until_it_has_stopped, until_it_trains, wait_for

from qfleet import Run

# KillWait, the time from scancel's SIGTERM to its SIGKILL, is left at SLURM's default.
# SlurmdTimeout and cred_expire shorten the waits to notice a lost node and to requeue its job.
CONFIG = """
ClusterName=check
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/tmp/slurmd
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
AuthInfo=cred_expire=10
SlurmdParameters=config_overrides
SlurmdTimeout=30
MpiDefault=none
NodeName=node[1-3] CPUs=2 RealMemory=4000
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def cluster(tmp_path):
    key = tmp_path / "munge.key"
    key.write_bytes(secrets.token_bytes(128))
    key.chmod(0o600)
    (tmp_path / "slurm").mkdir()
    (tmp_path / "slurm" / "slurm.conf").write_text(CONFIG)
    with machines(tmp_path, "login", "node1", "node2", "node3") as (login, *nodes):
        for machine in (login, *nodes):
            machine.run("mount", "--bind", tmp_path / "slurm", "/etc/slurm")
            machine.run("mkdir", "/run/munge")
            files = (f"--{name}-file=/run/munge/{name}" for name in ("log", "pid", "seed"))
            machine.run("munged", "--force", f"--key-file={key}", *files)
            machine.serve("slurmctld" if machine is login else "slurmd", "-D")
        wait_for(lambda: login.run("sinfo", "-ho%D %t", check=False) == "3 idle\n", "SLURM's nodes")
        yield login, *nodes


def test_a_job_is_cancelled_resumes_loses_a_node_and_meets_its_time_limit(cluster, tmp_path):
    login, head, worker, spare = cluster
    run = Run(tmp_path / "run")
    (tmp_path / "deploy").symlink_to(CHECKOUT / "deploy")  # so that the jobs' logs land here
    login.run("scontrol", "update", f"NodeName={spare.name}", "State=DRAIN", "Reason=spare")

    def submit():
        sbatch = ("env", "--chdir", tmp_path, "WORKERS=1", "sbatch", "--parsable")
        here = ("--gpus=0", f"--nodelist={head.name}")
        return login.run(*sbatch, *here, "deploy/slurm.sbatch", run.path, *SMALL_RUN).strip()

    def until_nothing_is_left():
        wait_for(lambda: not login.run("squeue", "--noheader"), "the jobs to end")
        wait_for(lambda: "raylet" not in head.run("ps", "-eo", "comm"), "Ray to end")

    job = submit()
    status = until_it_trains(run, [head, worker])
    assert "running" in login.run("srun", "--jobid", job, "--overlap", "qfleet", "status", run.path)
    # Where SLURM tracks a job by its cgroup, scancel reaches these too. Here they would escape it.
    head.run("kill", *(role["pid"] for role in status["roles"] if role["node"] == head.ip))
    before = until_it_trains(run, [head, worker])
    login.run("scancel", job)
    cancelled = until_it_has_stopped(run, before)
    assert cancelled["restarts"] == 0
    until_nothing_is_left()

    job = submit()
    resumed = until_it_trains(run, [head, worker])
    assert resumed["updates"] > cancelled["updates"]
    assert resumed["replay_size"] > cancelled["replay_size"] > 0

    worker.kill()
    wait_for(lambda: "down" in login.run("sinfo", "-ho%t", "-n", worker.name), "SLURM to notice")
    until_it_trains(run, [head])
    login.run("scontrol", "update", f"NodeName={spare.name}", "State=RESUME")
    before = until_it_trains(run, [head, spare])

    login.run("scontrol", "update", f"JobId={job}", "EndTime=now+170seconds")
    until_it_has_stopped(run, before)
    until_nothing_is_left()
    assert {"JobState=COMPLETED", "Restarts=0"} <= {
        *login.run("scontrol", "show", "job", job).split()
    }
