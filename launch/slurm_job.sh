#!/usr/bin/env bash
# The job that slurm.sh submits: runs its arguments on every task, and requeues after a clean stop.
set -uo pipefail

command=("$@")
job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  command+=("--index=$SLURM_ARRAY_TASK_ID")
  # One task of an array has the array's own id, which Slurm reads as all of them.
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

# Only a task knows how many there are. With --nodes=2 alone, this shell is not told.
# shellcheck disable=SC2016
task='if ((SLURM_NTASKS > 1)); then exec "$@" --distributed; else exec "$@"; fi'

# In Slurm 22.05, srun does not inherit sbatch's --cpus-per-task.
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

is_running() { [[ $(squeue --noheader --jobs="$job" --format=%T) == RUNNING ]]; }

# srun answers SIGTERM by killing the tasks. So it gets a process group of its own, and a signal to this shell's group
# is passed to the tasks through Slurm. Once Slurm is ending the job, it signals them itself and refuses srun's kill.
trap 'is_running && scancel --signal=TERM "$job"' TERM
setsid --wait srun bash -c "$task" task "${command[@]}" &
step=$!
# A trapped signal interrupts wait, so wait again while srun lives.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?

# 75 means "saved, run me again". A job that scancel ended is not brought back.
if ((status == 75)) && is_running; then
  scontrol requeue "$job"
fi
exit "$status"
