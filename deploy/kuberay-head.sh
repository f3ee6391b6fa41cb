#!/usr/bin/env bash
# The head pod's two commands:
#   kuberay-head.sh train RUN TARGET [train's options]    the RayJob's entrypoint
#   kuberay-head.sh stop                                  the pod's preStop hook
set -euo pipefail
notes=${TMPDIR:-/tmp}/qfleet-head

case ${1:-} in
train)
  mkdir -p "$notes"
  realpath --canonicalize-missing -- "${2:?Give a run folder, then a target.}" >"$notes/run"
  "$(dirname "$0")/train-or-resume.sh" "${@:2}"
  # An evicted run is not done, and KubeRay starts a job again only if it fails.
  if [[ -e $notes/pod-is-ending ]]; then
    echo "The run stopped because its pod is ending." >&2
    exit 1
  fi
  ;;
stop)
  # Kubernetes holds back its SIGTERM, which ends Ray at once, until this has returned.
  [[ -e $notes/run ]] || exit 0
  touch "$notes/pod-is-ending"
  exec qfleet stop "$(<"$notes/run")"
  ;;
*)
  echo "Give train or stop." >&2
  exit 2
  ;;
esac
