#!/usr/bin/env bash
# Makes the environment, checks this machine's GPUs or TPUs on made-up data, and prints tables for the docs.
# Without an accelerator it checks the CPU. Arguments go to `caem verify`, such as --small or --json.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

extra=
if [[ -z ${CAEM_EXTRAS:-} ]]; then
  if [[ -e /dev/nvidiactl ]]; then
    extra=cuda
  elif [[ -e /dev/accel0 || -e /dev/vfio/0 ]]; then
    extra=tpu
  fi
fi
make_environment "$extra"
become "$venv/bin/caem" verify "$@"
