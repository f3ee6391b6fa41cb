#!/usr/bin/env bash
# For a job that may be started again: trains on this cluster, or goes on with the run.
#   train-or-resume.sh RUN TARGET [train's options]
set -euo pipefail
run=${1:?Give a run folder, then a target.}
shift
if [[ -e $run/config.yaml ]]; then
  exec qfleet resume --address auto -- "$run"
fi
exec qfleet train --address auto --out="$run" "$@"
