#!/usr/bin/env bash
# One GPU node and four CPU nodes. Add your partitions and account, then from the repository's
# root, with an environment active that has qfleet and the same path on every node:
#   sbatch deploy/slurm.sbatch RUN TARGET [train's options]
# RUN must be on storage that outlives the job. Submit the same line again to go on with it.
#SBATCH --job-name=qfleet --time=24:00:00
#SBATCH --signal=B:TERM@180
#SBATCH --nodes=1 --gpus=1 --exclusive --mem=0
#SBATCH hetjob
#SBATCH --nodes=4 --exclusive --mem=0 --time=24:00:00
set -euo pipefail

# srun hands the token on in the environment, where other users cannot see it.
RAY_AUTH_TOKEN=$(ray get-auth-token --generate)
RAY_ADDRESS=$(hostname):6379
export RAY_AUTH_TOKEN RAY_ADDRESS RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
workers=$SLURM_JOB_NUM_NODES_HET_GROUP_1

# Not `ray symmetric-run`: it exits with 0 when Ray fails to start, and ends with `ray stop`,
# which also ends the user's other Rays. SLURM ends these processes with the job.
# Only actors reserve CPUs, so the head's cores are left to the learner and the shards.
ray start --head --port=6379 --num-cpus=0
srun --het-group=1 --ntasks="$workers" --ntasks-per-node=1 --cpu-bind=none \
  --no-kill --kill-on-bad-exit=0 --wait=0 ray start --address="$RAY_ADDRESS" --block &

# qfleet sizes the fleet by the cores that are there when it starts.
timeout 300 python - "$workers" <<'PYTHON' || { echo "The workers did not all join." >&2; exit 1; }
import sys, time, ray
ray.init()
while sum(node["Alive"] for node in ray.nodes()) <= int(sys.argv[1]):
    time.sleep(1)
PYTHON

# exec, so that the signal before the time limit reaches qfleet, which stops with a checkpoint.
exec deploy/train-or-resume.sh "$@"
