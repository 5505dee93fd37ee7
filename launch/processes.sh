#!/usr/bin/env bash
# Runs caem as several processes on this machine, one a GPU if there are any.
#   launch/processes.sh 2 --config=demo
# CAEM_PORT is the coordinator's port on 127.0.0.1 (default 12355).
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

if [[ ! ${1:-} =~ ^[1-9][0-9]*$ ]]; then
  echo "Usage: launch/processes.sh COUNT [caem's arguments]" >&2
  exit 2
fi
count=$1
shift
make_environment ""

pids=()
# Background jobs ignore Ctrl-C, so both signals reach them as SIGTERM.
trap 'kill -TERM "${pids[@]}" 2>/dev/null || true' INT TERM
for ((id = 0; id < count; id++)); do
  command=("$venv/bin/caem" "$@" "--coordinator=127.0.0.1:${CAEM_PORT:-12355}" "--num_processes=$count" "--process_id=$id")
  if [[ -n ${CAEM_DRY_RUN:-} ]]; then
    quoted "${command[@]}"
  else
    JAX_LOCAL_DEVICE_IDS=$id "${command[@]}" &
    pids+=($!)
  fi
done

status=0
for pid in ${pids[@]+"${pids[@]}"}; do
  code=0
  # A trapped signal interrupts wait, so wait again while the process lives.
  while kill -0 "$pid" 2>/dev/null; do wait "$pid" || true; done
  wait "$pid" || code=$?
  ((status)) || status=$code
done
exit "$status"
