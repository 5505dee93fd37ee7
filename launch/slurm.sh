#!/usr/bin/env bash
# Submits caem to Slurm, with any number of GPUs a task. Options before "--" go to sbatch.
#   launch/slurm.sh --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=8 --mem=128G --time=4:00:00 \
#     -- --config=anet_cd
# With --array, each array task runs that index of a sweep.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

options=()
while (($#)) && [[ $1 != -- ]]; do
  options+=("$1")
  shift
done
if (($# < 2)); then
  echo "Usage: launch/slurm.sh [sbatch's options] -- [caem's arguments]" >&2
  exit 2
fi
shift
# CUDA 12's libraries and CUDA 13's overwrite each other, so never add the one to the other.
if [[ ${CAEM_EXTRAS:-} == *cuda* ]]; then make_environment ""; else make_environment cuda; fi
# The tasks get SIGTERM two minutes before the time limit, which leaves time to save.
become sbatch --job-name=caem --requeue --open-mode=append --signal=TERM@120 \
  ${options[@]+"${options[@]}"} "$root/launch/slurm_job.sh" "$venv/bin/caem" "$@"
