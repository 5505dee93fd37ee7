#!/usr/bin/env bash
# The job that slurm.sh submits: runs its arguments on every task, and requeues after a clean stop.
set -uo pipefail

command=("$@")
((${SLURM_NTASKS:-1} > 1)) && command+=(--distributed)
[[ -n ${SLURM_ARRAY_TASK_ID:-} ]] && command+=("--index=$SLURM_ARRAY_TASK_ID")

# Preemption signals this shell too. It must outlive the tasks' save.
trap : TERM
srun "${command[@]}"
status=$?
# 75 means "saved, run me again". A job that scancel ended is not brought back.
if ((status == 75)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
