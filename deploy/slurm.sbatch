#!/usr/bin/env bash
# One GPU node, which asks for four CPU nodes. Add your partitions and account, here and for the
# workers. Then from the repository's root, with an environment active that has qfleet and the
# same path on every node:
#   [WORKERS=4] sbatch deploy/slurm.sbatch RUN TARGET [train's options]
# RUN must be on storage that outlives the job. Submit the same line again to go on with it.
#SBATCH --job-name=qfleet --time=24:00:00
#SBATCH --nodes=1 --gpus=1 --exclusive --mem=0
#SBATCH --signal=B:TERM@180
set -euo pipefail
workers=${WORKERS:-4}
worker_options=(--job-name=qfleet-worker --nodes=1 --exclusive --mem=0 --requeue)

# sbatch hands the token on in the environment, where other users cannot see it.
RAY_AUTH_TOKEN=$(ray get-auth-token --generate)
RAY_ADDRESS=$(hostname):6379
export RAY_AUTH_TOKEN RAY_ADDRESS RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# scancel sends SIGTERM to all of a job's processes at once, and qfleet needs Ray to write its
# checkpoint. So Ray starts with that signal blocked, and SLURM kills it when this script ends.
# Only actors reserve CPUs, so half the cores are left to the learner and the shards.
# Not `ray symmetric-run`: it exits with 0 when Ray fails to start, and ends with `ray stop`,
# which also ends the user's other Rays.
python - ray start --head --port=6379 --num-cpus=$(((SLURM_CPUS_ON_NODE + 1) / 2)) <<'PYTHON'
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.execvp(sys.argv[1], sys.argv[1:])
PYTHON

# Each worker is a job of its own, which SLURM queues again if its node fails. As a part of a
# heterogeneous job, a failed worker would end the head too, even under --no-kill.
if ((workers)); then
  limit=$(squeue --noheader --format=%l --jobs="$SLURM_JOB_ID")
  array=$(sbatch --parsable --array="1-$workers" --time="$limit" "${worker_options[@]}" \
    --wrap="ray start --address=$RAY_ADDRESS --block")
  trap 'scancel "${array%;*}"' EXIT
fi

# A fixed number of actors must fit the nodes that are there at the start.
timeout 300 python - "$workers" <<'PYTHON' || echo "Starting before all the workers have joined."
import sys, time, ray
ray.init()
while sum(node["Alive"] for node in ray.nodes()) <= int(sys.argv[1]):
    time.sleep(1)
PYTHON

# The signal before the time limit reaches only this script. It also interrupts `wait`.
trap 'kill "$!" 2>/dev/null || true' TERM
deploy/train-or-resume.sh "$@" &
driver=$!
while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done
wait "$driver"
